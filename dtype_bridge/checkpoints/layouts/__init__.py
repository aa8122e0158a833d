"""One file for each publisher of quantized checkpoints."""
