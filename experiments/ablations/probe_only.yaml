# Baseline with the probe
model:
  network:
    backdoor: false
    instrument: false
    probe: true
