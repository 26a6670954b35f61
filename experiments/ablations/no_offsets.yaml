# DCI without the stratified offsets
model:
  network:
    estimator: none
    erasure: true
    probe: true
