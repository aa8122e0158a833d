"""Converted layers, and the one function that installs them."""
