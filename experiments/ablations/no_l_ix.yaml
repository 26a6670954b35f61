# Without L_IX
model:
  loss:
    relevance: 0
