# For the phantom's own small encoders.
model:
  network:
    # These encoders are trained, so no direction can be erased, and the offsets alone must remove the shortcuts.
    estimator_strength: 4
trainer:
  max_epochs: 12
