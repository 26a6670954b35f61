# K = 16
model:
  network:
    prototypes: 16
    concepts: 16
