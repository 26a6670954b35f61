"""Errors, files, caching and logging."""
