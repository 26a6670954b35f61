# K = 256
model:
  network:
    prototypes: 256
    concepts: 256
