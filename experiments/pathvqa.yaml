data:
  class_path: dci_lightning.datamodules.PathVQA
trainer:
  max_epochs: 12
