# A classifier in place of the text decoder
model:
  network:
    decoder: classifier
