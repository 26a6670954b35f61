# SLAKE's English questions: trains and validates on CT and MRI, and tests on X-ray.
data:
  class_path: dci_lightning.datamodules.SLAKE
  init_args:
    held_out_modality: X-Ray
trainer:
  max_epochs: 14
