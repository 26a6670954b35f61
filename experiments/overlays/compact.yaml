# The quick overlay, trained for longer. Larger encoders and fine-tuned layers did no better on validation data.
model:
  encoders:
    vision: facebook/dinov2-small
    text: sentence-transformers/all-MiniLM-L6-v2
    freeze_vision: true
    freeze_text: true
    grid: 8
  network:
    width: 128
    heads: 4
    depth: 1
    dropout: 0.2
    feature_dropout: 0.3
    intervention: true
    decoder: text
    confounder_source: image
  loss:
    label_smoothing: 0.1
    localization: 2.0
    relevance: 0.01
    independence: 0.01
    exclusion: 0.005
    consistency: 0.05
    reconstruction: 0.01
  optimizer:
    lr: 2.0e-3
data:
  init_args:
    batch_size: null
trainer:
  max_epochs: null
training_steps: 1500
selection_tolerance: 1.0
refit: true
continue_refit: true
