# DCI as in the paper: no logit adjustment
model:
  network:
    intervention: false
