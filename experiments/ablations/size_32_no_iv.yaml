# K = 32, without IV
model:
  network:
    prototypes: 32
    concepts: 32
    instrument: false
