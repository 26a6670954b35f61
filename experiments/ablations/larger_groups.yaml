# Twice as many questions to an image
data:
  init_args:
    questions_per_image: 8
