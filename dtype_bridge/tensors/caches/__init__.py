"""Writes new keys and values into a cache."""
