# Skip the refit on training and validation data.
refit: false
