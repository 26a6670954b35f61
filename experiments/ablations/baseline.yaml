# Baseline: no BDA, no IV
model:
  network:
    backdoor: false
    instrument: false
