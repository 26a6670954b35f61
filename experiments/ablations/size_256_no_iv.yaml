# K = 256, without IV
model:
  network:
    prototypes: 256
    concepts: 256
    instrument: false
