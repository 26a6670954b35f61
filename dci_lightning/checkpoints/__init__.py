"""Checkpoint serialization and format migrations."""
