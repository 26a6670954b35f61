# Adjust for each question's own answer prior.
data:
  init_args:
    confounder_columns: [question]
