"""Checkpoints made by hand."""

import json
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy
import torch
from safetensors.torch import save_file

from dtype_bridge.layouts.stored import Header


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


def shards_of(tensors, metadata=None):
    """Returns the tensors as a layout is given them, with no file."""
    headers = {name: Header(Path("a"), t.dtype, tuple(t.shape)) for name, t in tensors.items()}
    return SimpleNamespace(headers=headers, metadata=metadata or {}, read=tensors.__getitem__)


def read_weights(weights, tensors, declared=None):
    """Reads each weight that a layout has found, and returns them by name."""
    return {
        weight.name: weight.read(declared, *[name and tensors[name] for name in weight.tensors])
        for weight in weights
    }


def read_layout(layout, tensors, config=None, declared=None, metadata=None):
    return read_weights(layout.weights(shards_of(tensors, metadata), config), tensors, declared)


def spread(scale, block, shape):
    """Returns each value's scale, for blocks of these rows and columns in the last two axes."""
    whole = scale.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return whole[..., : shape[-2], : shape[-1]]


def words_of(codes, bits):
    """Packs rows of unsigned codes into int32, the first code lowest, by arithmetic."""
    per_word = 32 // bits
    padded = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % per_word))
    shifted = padded.unflatten(-1, (-1, per_word)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).to(torch.int32)


def tree(folder):
    """Returns the text of every file below a folder, by its relative path."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def mode_of(path):
    return Path(path).stat().st_mode & 0o7777


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
