# DCI without the intervention
model:
  network:
    intervention: false
