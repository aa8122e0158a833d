"""The CPU route, whose kernels are in the extension."""
