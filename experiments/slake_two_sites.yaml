# SLAKE's yes/no questions at two simulated sites, which predict the answer in training and validation but not at test.
data:
  class_path: dci_lightning.datamodules.SLAKE
  init_args:
    yes_no_only: true
    site_signature: noise
    site_agreement: 0.9
trainer:
  max_epochs: 12
