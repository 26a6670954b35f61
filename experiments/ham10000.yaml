# HAM10000's seven diagnoses, from all four sources, split by lesion and adjusted for the source. Add --data.root.
data:
  class_path: dci_lightning.datamodules.HAM10000
  init_args:
    confounder_columns: [dataset]
    group_columns: [dataset]
trainer:
  max_epochs: 12
