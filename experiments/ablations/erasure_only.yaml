# Baseline with erasure
model:
  network:
    backdoor: false
    instrument: false
    erasure: true
