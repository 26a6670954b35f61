# Skip the refit on training and validation data, which halves the time.
refit: false
