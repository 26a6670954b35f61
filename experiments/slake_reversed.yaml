# SLAKE, subsampled so that each question's frequent training answers are rare in validation and test.
data:
  class_path: dci_lightning.datamodules.SLAKE
  init_args:
    reverse_priors: true
trainer:
  max_epochs: 10
