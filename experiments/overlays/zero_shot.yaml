# A generative overlay's model with no training. As a row of a sweep, give this file's path.
model:
  generative:
    zero_shot: true
    prompt: "{question}\nGive a very brief answer."
