"""What to do to each layer: choose, print, store, or read from a config."""
