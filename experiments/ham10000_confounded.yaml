# Malignant or not, in a subsample of two of HAM10000's clinics. The clinic predicts the answer, except at test.
data:
  class_path: dci_lightning.datamodules.HAM10000
  init_args:
    subsample_sizes: [800, 200, 500]
    site_agreement: 0.9
    group_columns: [site, site_is_usual]
trainer:
  max_epochs: 12
