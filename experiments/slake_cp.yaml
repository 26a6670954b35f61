# SLAKE-CP, whose test split pairs questions with new answers (the paper's Table IV).
data:
  class_path: dci_lightning.datamodules.SLAKECP
  init_args:
    # The published validation split does not shift as the test split does.
    validation: new_pairings
trainer:
  max_epochs: 8
