# K = 64
model:
  network:
    prototypes: 64
    concepts: 64
