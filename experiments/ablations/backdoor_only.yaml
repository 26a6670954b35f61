# The paper's BDA only
model:
  network:
    instrument: false
    estimator: none
    intervention: false
