"""Training with all three products of each linear layer quantized."""
