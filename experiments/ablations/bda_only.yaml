# BDA only
model:
  network:
    instrument: false
