"""What transformers, diffusers, peft and vLLM expect of a checkpoint."""
