# Random D_v and D_t
model:
  network:
    visual_dictionary: random
    textual_dictionary: random
