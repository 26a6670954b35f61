"""Diagnostics of a trained model on its test split."""
