# BiomedCLIP's ViT-B/16 and PubMedBERT, fine-tuned. It wants a GPU.
model:
  encoders:
    vision: open_clip:hf-hub:microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224
    text: open_clip:hf-hub:microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224
  network:
    intervention: true
  optimizer:
    encoder_lr: 1.0e-5
