# For the phantom: adjust for both of its confounders.
data:
  init_args:
    confounder_columns: [site, scanner]
