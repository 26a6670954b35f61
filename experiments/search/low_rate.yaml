# learning rate 5e-4
model:
  optimizer:
    lr: 5.0e-4
