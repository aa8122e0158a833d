"""The route through our own Triton kernel, which decodes a weight in registers."""
