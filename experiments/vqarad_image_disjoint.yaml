# VQA-RAD with no image shared between training, validation and test.
data:
  class_path: dci_lightning.datamodules.VQARAD
  init_args:
    split: image_disjoint
    # A tenth would be about 25 images, too few to select a checkpoint on.
    validation_share: 0.25
trainer:
  max_epochs: 10
