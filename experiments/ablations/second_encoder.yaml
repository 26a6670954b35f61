# SigLIP 2 as a second vision encoder
model:
  encoders:
    second_vision: google/siglip2-base-patch16-224
    second_image_size: 224
