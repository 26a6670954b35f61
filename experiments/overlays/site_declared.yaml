# Adjust for the column `site`.
data:
  init_args:
    confounder_columns: [site]
