# Float32 precision
trainer:
  precision: 32-true
