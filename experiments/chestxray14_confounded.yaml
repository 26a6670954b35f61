# Any finding or none, in a subsample of ChestX-ray14. The view (AP or PA) predicts the answer, except at test.
data:
  class_path: dci_lightning.datamodules.ChestXray14
  init_args:
    subsample_sizes: [480, 120, 240]
    site_agreement: 0.9
    group_columns: [site, site_is_usual]
trainer:
  max_epochs: 12
