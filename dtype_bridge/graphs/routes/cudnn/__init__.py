"""The route through the graphs of cuDNN."""
