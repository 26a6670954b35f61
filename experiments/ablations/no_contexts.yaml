# Logit adjustment conditioned on the question only
model:
  network:
    contexts: 0
