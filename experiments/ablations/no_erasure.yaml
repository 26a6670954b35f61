# DCI without erasure
model:
  network:
    erasure: false
