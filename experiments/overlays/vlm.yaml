# Qwen3-VL-4B with a LoRA adapter, for one or two 24 GB GPUs. Its real weights have not been run, so it is untuned.
model:
  generative:
    model: Qwen/Qwen3-VL-4B-Instruct
    frozen_dtype: bfloat16
    checkpoint_activations: true
  network:
    width: 128
    confounder_source: image
  loss:
    relevance: 0.01
    independence: 0.01
    exclusion: 0.005
    consistency: 0.05
    reconstruction: 0.01
  optimizer:
    lr: 2.0e-4
data:
  init_args:
    batch_size: 16
    questions_per_image: 8
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
