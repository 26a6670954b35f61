# K = 32
model:
  network:
    prototypes: 32
    concepts: 32
