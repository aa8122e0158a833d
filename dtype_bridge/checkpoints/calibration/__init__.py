"""Converts a language model's checkpoint with data, holding one block at a time."""
