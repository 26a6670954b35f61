# D_t only
model:
  network:
    visual_dictionary: none
