"""One file for each publisher of quantized checkpoints, with its config and its tensors."""
