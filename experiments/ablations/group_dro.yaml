# Baseline with GroupDRO
model:
  network:
    backdoor: false
    instrument: false
    estimator: group_dro
