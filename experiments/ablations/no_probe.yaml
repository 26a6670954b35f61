# DCI without the probe
model:
  network:
    probe: false
