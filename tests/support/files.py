"""Checkpoints made by hand."""

import json

import ml_dtypes
import numpy
import torch
from safetensors.torch import save_file


def written(folder, tensors, config=None, name="config.json"):
    save_file(tensors, folder / "model.safetensors")
    if config:
        (folder / name).write_text(json.dumps({"quantization_config": config}))
    return folder


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


def fp4(*shape):
    """Packed bytes, and their values by ml_dtypes."""
    data = torch.randint(256, shape, dtype=torch.uint8)
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2).numpy()
    return data, torch.from_numpy(codes.view(ml_dtypes.float4_e2m1fn).astype(numpy.float32))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
