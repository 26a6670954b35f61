# Both encoders trained end to end, at a size that a CPU can afford. It measures what grouping costs in accuracy.
model:
  encoders:
    vision: timm:resnet18.a1_in1k
    text: sentence-transformers/all-MiniLM-L6-v2
    image_size: 96
  network:
    width: 128
    heads: 4
    depth: 1
  loss:
    relevance: 0.01
    independence: 0.01
    exclusion: 0.005
    consistency: 0.05
    reconstruction: 0.01
  optimizer:
    lr: 1.0e-3
    encoder_lr: 1.0e-4
trainer:
  max_epochs: 3
