# One model for both radiology benchmarks. The results show each of them as a group.
data:
  class_path: dci_lightning.datamodules.Combined
  init_args:
    sources:
      - class_path: dci_lightning.datamodules.VQARAD
        init_args: {split: clean, validation_share: 0.25}
      - class_path: dci_lightning.datamodules.SLAKE
trainer:
  max_epochs: 14
