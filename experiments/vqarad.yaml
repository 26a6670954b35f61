# The paper's VQA-RAD experiment. Its published split trains on paraphrases of test questions,
# so the results also show no_rewording: the test questions that have none in training.
data:
  class_path: dci_lightning.datamodules.VQARAD
  init_args:
    split: published
trainer:
  max_epochs: 20
