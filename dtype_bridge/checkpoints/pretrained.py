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
from dtype_bridge.checkpoints.loading import load_base
from dtype_bridge.checkpoints.reader import Checkpoint, own_dtype
from dtype_bridge.checkpoints.readers import adapters
from dtype_bridge.checkpoints.readers.architectures import blank_model, is_diffusers
from dtype_bridge.checkpoints.readers.part_dtypes import noted_dtypes
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.plumbing.json_files import PathLike
from dtype_bridge.tensors.storage import wide_float


def _model_in(
    path: Path, dtype: torch.dtype, device: object, activations: bool, is_part: bool
) -> Any:
    checkpoint = Checkpoint(path)
    folder = checkpoint._folder
    model = blank_model(checkpoint.config, dtype)
    load_base(model, checkpoint, device, activations)
    if not is_diffusers(checkpoint.config):
        model.config.name_or_path = str(folder.resolve())  # `save` looks for the tokenizer there.
    if (folder / "generation_config.json").exists() and hasattr(model, "generation_config"):
        transformers = require("transformers", None)
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if not adapters.stored_in(folder):
        return model
    return adapters.injected(model, folder) if is_part else adapters.attached(model, folder)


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
    of_parts = noted_dtypes(root) if dtype is None else {}
    usual = own_dtype(Checkpoint(root / names[0])) if dtype is None else wide_float(dtype, "dtype")
    parts = {
        name: _model_in(root / name, of_parts.get(name, usual), device, activations, bool(name))
        for name in names
    }
    if (name := sole_part(root)) is not None:
        parts = {name: parts[""]}
    elif "" in parts:
        return parts[""]
    pipelines = require("diffusers", None).DiffusionPipeline
    dtypes = {"default": usual, **of_parts}
    pipeline = pipelines.from_pretrained(
        root, torch_dtype=dtypes, variant=variant_of(root), **parts
    )
    return pipeline if device is None else pipeline.to(device)
