# Batches not grouped by image
data:
  init_args:
    questions_per_image: 1
