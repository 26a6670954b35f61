# CheXpert's thirteen findings, without the uncertain labels. valid.csv is the test split. Add --data.root.
data:
  class_path: dci_lightning.datamodules.CheXpert
  init_args:
    uncertain_labels: ignore
    group_columns: [view]
trainer:
  max_epochs: 12
