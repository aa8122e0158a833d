"""Casts, packing, schemes and quantized tensors."""
