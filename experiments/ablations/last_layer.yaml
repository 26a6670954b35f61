# Baseline with last-layer retraining
model:
  network:
    backdoor: false
    instrument: false
    estimator: last_layer
