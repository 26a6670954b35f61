# Baseline with inverse-propensity weighting
model:
  network:
    backdoor: false
    instrument: false
    estimator: ipw
