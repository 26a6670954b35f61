# Full DCI
model:
  network:
    backdoor: true
    instrument: true
