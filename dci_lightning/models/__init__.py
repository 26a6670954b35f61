"""The DCI model in plain torch."""
