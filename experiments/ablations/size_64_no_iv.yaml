# K = 64, without IV
model:
  network:
    prototypes: 64
    concepts: 64
    instrument: false
