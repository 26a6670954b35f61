# Without L_IC
model:
  loss:
    independence: 0
