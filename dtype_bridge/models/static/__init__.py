"""Functional operators that calibration traced, and that run on static scales."""
