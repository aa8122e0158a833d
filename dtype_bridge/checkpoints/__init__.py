"""Quantized safetensors, in and out."""

from dtype_bridge.checkpoints.conversion import convert
from dtype_bridge.checkpoints.loading import load
from dtype_bridge.checkpoints.pretrained import from_pretrained
from dtype_bridge.checkpoints.reader import Checkpoint, open
from dtype_bridge.checkpoints.saving import save
from dtype_bridge.checkpoints.verification import Verification, verify
from dtype_bridge.dtypes.errors import CheckpointError

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Verification",
    "convert",
    "from_pretrained",
    "load",
    "open",
    "save",
    "verify",
]
