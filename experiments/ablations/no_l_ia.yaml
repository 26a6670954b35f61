# Without L_IA
model:
  loss:
    exclusion: 0
