# The phantom's own small encoders are trained from scratch, which takes longer than its default.
trainer:
  max_epochs: 12
