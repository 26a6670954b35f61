# IV only
model:
  network:
    backdoor: false
