# Without the reconstruction term
model:
  loss:
    reconstruction: 0
