# Baseline with the stratified estimator
model:
  network:
    backdoor: false
    instrument: false
    estimator: stratified
