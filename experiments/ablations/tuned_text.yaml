# The last two text layers fine-tuned
model:
  encoders:
    trainable_text_layers: 2
  optimizer:
    encoder_lr: 1.0e-4
