# L_IA marginal: I(I;A)
model:
  loss:
    exclusion_form: marginal
