"""from_pretrained: a checkpoint as its library's own model, with the weights kept quantized."""

from pathlib import Path
from typing import Any

import torch

from dtype_bridge.checkpoints.files.source_files import (
    converted_parts,
    located,
    sole_part,
    variant_of,
)
from dtype_bridge.checkpoints.hf import adapters
from dtype_bridge.checkpoints.hf.architectures import blank_model, is_diffusers
from dtype_bridge.checkpoints.loading import load_base
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.json_files import PathLike
from dtype_bridge.tensors.storage import WIDE_FLOATS, wide_float


def own_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Returns the config's dtype, or else that of the first high-precision tensor."""
    if checkpoint.config.keys() & {"dtype", "torch_dtype"}:
        return checkpoint._dtype
    for name in checkpoint:
        like = checkpoint.describe(name)
        if name not in checkpoint._quantized and like.dtype in WIDE_FLOATS and like.ndim > 0:
            return like.dtype
    return checkpoint._dtype


def _model_in(path: Path, dtype: torch.dtype, device: object, activations: bool) -> Any:
    checkpoint = Checkpoint(path)
    folder = checkpoint._folder
    model = blank_model(checkpoint.config, dtype)
    load_base(model, checkpoint, device, activations)
    if not is_diffusers(checkpoint.config):
        model.config.name_or_path = str(folder.resolve())  # `save` looks for the tokenizer there.
    if (folder / "generation_config.json").exists() and hasattr(model, "generation_config"):
        transformers = require("transformers", None)
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return adapters.attached(model, folder) if adapters.stored_in(folder) else model


def from_pretrained(
    name_or_folder: PathLike,
    *,
    dtype: object = None,
    device: object = None,
    activations: bool = True,
) -> Any:
    """Returns the transformers or diffusers model, in eval mode, with its weights still quantized.

    Two kinds of weight are dequantized, with a warning: those that transformers rearranges as it
    loads, and experts that cannot be stacked under one scheme.

    `dtype` is that of the tensors that are not quantized, by default the checkpoint's. A diffusers
    pipeline's folder gives the pipeline. The other arguments are as in `load`.
    """
    root = located(name_or_folder)
    names = converted_parts(root)
    if dtype is None:
        dtype = own_dtype(Checkpoint(root / names[0]))
    wide_dtype = wide_float(dtype, "dtype")
    parts = {name: _model_in(root / name, wide_dtype, device, activations) for name in names}
    if (name := sole_part(root)) is not None:
        parts = {name: parts[""]}
    elif "" in parts:
        return parts[""]
    pipelines = require("diffusers", None).DiffusionPipeline
    pipeline = pipelines.from_pretrained(
        root, torch_dtype=wide_dtype, variant=variant_of(root), **parts
    )
    return pipeline if device is None else pipeline.to(device)
