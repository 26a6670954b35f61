# SLAKE's English questions, in the official splits.
data:
  class_path: dci_lightning.datamodules.SLAKE
trainer:
  max_epochs: 14
