# DCI without the stratified estimator
model:
  network:
    estimator: none
