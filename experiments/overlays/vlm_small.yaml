# SmolVLM2-500M with a LoRA adapter. It trains on a CPU.
model:
  generative:
    model: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
    layers: 24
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
    lr: 4.0e-4
data:
  init_args:
    batch_size: 16
    questions_per_image: 8
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
