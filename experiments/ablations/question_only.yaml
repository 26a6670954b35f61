# Question only
model:
  network:
    backdoor: false
    instrument: false
    use_image: false
