# Baseline with the stratified offsets
model:
  network:
    backdoor: false
    instrument: false
    estimator: stratified
    erasure: false
    probe: false
