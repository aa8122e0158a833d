"""Slicing, reshaping, joining and writing QuantizedTensors. Nothing here rounds stored values."""
