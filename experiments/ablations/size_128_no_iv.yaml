# K = 128, without IV
model:
  network:
    prototypes: 128
    concepts: 128
    instrument: false
