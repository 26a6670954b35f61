# For the phantom: validate with the confounders reversed, as they are at test.
data:
  init_args:
    validation: reversed
