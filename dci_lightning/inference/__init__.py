"""Asking a trained model, and seeing why it answered."""
