# D_v only
model:
  network:
    textual_dictionary: none
