# Baseline with post-hoc logit adjustment
model:
  network:
    backdoor: false
    instrument: false
    estimator: logit_adjustment
