# Lexical question features
model:
  network:
    lexical: true
