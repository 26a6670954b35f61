# half strength
model:
  network:
    estimator_strength: 0.5
