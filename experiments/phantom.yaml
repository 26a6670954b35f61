# Generated images with planted confounders, and small encoders that need no download.
data:
  class_path: dci_lightning.datamodules.Phantom
model:
  encoders:
    vision: tiny
    text: tiny
  network:
    width: 64
    heads: 4
    depth: 1
    intervention: true
  optimizer:
    lr: 1.0e-3
trainer:
  max_epochs: 8
