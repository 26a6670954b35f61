# DCI without the dictionaries
model:
  network:
    backdoor: false
    estimator: stratified
    intervention: always
