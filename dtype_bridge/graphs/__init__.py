"""Matmul and convolution: described once, then lowered to cuDNN, checked or run."""
