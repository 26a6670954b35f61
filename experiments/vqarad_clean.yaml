# VQA-RAD with no paraphrase of a test question in training.
data:
  class_path: dci_lightning.datamodules.VQARAD
  init_args:
    split: clean
    # A tenth is about 120 distinct questions, on which the first epoch can win by chance.
    validation_share: 0.25
trainer:
  max_epochs: 10
