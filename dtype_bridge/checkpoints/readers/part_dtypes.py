"""The dtype of each model of a saved pipeline, such as a float32 VAE beside a bfloat16 denoiser."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from dtype_bridge.checkpoints.files.source_files import is_pipeline_folder
from dtype_bridge.plumbing.json_files import read_json
from dtype_bridge.tensors.storage import WIDE_FLOATS, format_of, high_precision_dtype

_INDEX = "model_index.json"
_KEY = "_dtype_bridge_dtypes"  # diffusers passes over a key that begins with an underscore.


def note_dtypes(folder: Path, parts: Mapping[str, nn.Module]) -> None:
    """Records the dtype of each part in the pipeline's index."""
    dtypes = {name: getattr(part, "dtype", None) for name, part in parts.items()}
    names = {name: format_of(dtype).name for name, dtype in dtypes.items() if dtype in WIDE_FLOATS}
    index = read_json(folder / _INDEX) | {_KEY: names}
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def noted_dtypes(folder: Path) -> dict[str, torch.dtype]:
    """Returns what `note_dtypes` recorded, by the parts' names."""
    if not is_pipeline_folder(folder):
        return {}
    names = read_json(folder / _INDEX).get(_KEY)
    if not isinstance(names, dict):
        return {}
    return {
        part: high_precision_dtype(name, f"The dtype of {part}") for part, name in names.items()
    }
