# No refit on the validation data
refit: false
