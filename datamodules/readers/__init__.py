"""Readers of table files, and the interpretation of their columns."""
