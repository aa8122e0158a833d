"""Each operator's forms in cuDNN."""
