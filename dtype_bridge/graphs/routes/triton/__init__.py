"""The route through our own Triton kernels, which dequantize in registers."""
