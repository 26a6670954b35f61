# SLAKE, subsampled so that each question's frequent training answers are rare at test. Validation is like training.
data:
  class_path: dci_lightning.datamodules.SLAKE
  init_args:
    reverse_priors: true
    reverse_validation: false
trainer:
  max_epochs: 10
