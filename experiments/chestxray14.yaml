# ChestX-ray14's fourteen findings, split by patient and adjusted for the view. Add --data.root.
data:
  class_path: dci_lightning.datamodules.ChestXray14
  init_args:
    each_finding: true
    confounder_columns: [view]
    group_columns: [view]
trainer:
  max_epochs: 12
