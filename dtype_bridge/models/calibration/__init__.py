"""Runs data through a model, and measures."""
