"""A quantized KV cache for transformers' models."""
