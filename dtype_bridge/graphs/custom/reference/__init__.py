"""Computes a cuDNN graph from its own description, in float64.

It shares no code with the lowering or with our kernels, so it can judge both.
"""
