# K = 16, without IV
model:
  network:
    prototypes: 16
    concepts: 16
    instrument: false
