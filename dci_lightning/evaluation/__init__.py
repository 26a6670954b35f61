"""Scoring and statistics on strings. Independent of Lightning and of the DCI model."""
