"""Which GPU a device is."""

import functools

import torch


@functools.cache
def capability_of(device: torch.device) -> int:
    """Returns the compute capability times 100: 900 for an H100, and 0 if it is no NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 100 * major + 10 * minor
