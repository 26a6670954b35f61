"""The paper's model: two encoders, a fusion transformer, and a decoder over the training answers."""
