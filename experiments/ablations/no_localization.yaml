# No box supervision of the attention
model:
  loss:
    localization: 0.0
