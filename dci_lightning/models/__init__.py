"""The model interface and its implementations, in plain torch."""
