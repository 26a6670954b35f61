# The paper's loss weights
model:
  loss:
    relevance: 0.1
    independence: 0.1
    exclusion: 0.05
    consistency: 0.5
    reconstruction: 0.1
