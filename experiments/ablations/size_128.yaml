# K = 128
model:
  network:
    prototypes: 128
    concepts: 128
