# L_IA conditional on X
model:
  loss:
    exclusion_form: conditional
