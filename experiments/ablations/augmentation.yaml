# Augmentation, four views
model:
  encoders:
    views: 4
