"""Tensors to and from the libraries around us."""
