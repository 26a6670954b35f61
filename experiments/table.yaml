# Your own images: add --data.table questions.csv. docs/data.md gives the format.
data:
  class_path: dci_lightning.datamodules.Table
trainer:
  max_epochs: 20
