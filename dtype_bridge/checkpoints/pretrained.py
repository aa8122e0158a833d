"""from_pretrained: a checkpoint as its library's own model, with the weights kept quantized."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dtype_bridge._compat.offloading import accelerate
from dtype_bridge.checkpoints.files.source_files import (
    converted_parts,
    is_pipeline_folder,
    located,
    sole_part,
    variant_of,
    weights_of_variant,
)
from dtype_bridge.checkpoints.loading import load_base
from dtype_bridge.checkpoints.reader import Checkpoint, own_dtype
from dtype_bridge.checkpoints.readers import adapters
from dtype_bridge.checkpoints.readers.architectures import BuildOptions, blank_model, is_diffusers
from dtype_bridge.checkpoints.readers.part_dtypes import noted_dtypes
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.plumbing.json_files import PathLike
from dtype_bridge.tensors.storage import high_precision_dtype

_HUB_OPTIONS = "revision", "token", "cache_dir", "local_files_only", "force_download"
# Options of the libraries that are accepted and dropped, as we always load in that way.
_IGNORED_OPTIONS = "low_cpu_mem_usage", "use_safetensors", "weights_only"


class _Placement(NamedTuple):
    device: object = None
    device_map: object = None
    max_memory: object = None
    offload_folder: object = None


def _model_in(
    path: Path,
    dtype: torch.dtype,
    placement: _Placement,
    activations: bool,
    building: BuildOptions,
    is_part: bool,
) -> Any:
    """Builds, fills, places and returns the model of one checkpoint.

    If the folder has peft adapters, it comes as a PeftModel. A part of a pipeline, which `is_part`
    marks, gets them in place instead.

    `dtype` is that of the unquantized tensors. With `activations`, inputs are quantized as the
    config says. `building` has the config's overrides, and the folder whose code may be run.
    """
    checkpoint = Checkpoint(path)
    folder = checkpoint._folder
    # A blank model has its parameters on the meta device.
    model = blank_model(checkpoint.config, dtype, building)
    load_base(model, checkpoint, placement.device, activations)  # It fills all but the adapters.
    if placement.device_map is not None:
        accelerate.dispatch(
            model, placement.device_map, placement.max_memory, placement.offload_folder
        )
    if not is_diffusers(checkpoint.config):
        model.config.name_or_path = str(folder.resolve())  # `save` looks for the tokenizer there.
    if (folder / "generation_config.json").exists() and hasattr(model, "generation_config"):
        transformers = require("transformers", None)
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if not adapters.stored_in(folder):
        return model
    return adapters.injected(model, folder) if is_part else adapters.attached(model, folder)


def _pipeline_in(
    root: Path,
    dtypes: Mapping[str, torch.dtype],
    placement: _Placement,
    activations: bool,
    variant: str | None,
    options: Mapping[str, Any],
) -> Any:
    """Returns the pipeline. We load its converted parts, and diffusers the rest.

    A part is one of its models. `dtypes` is by the parts' names, with "default" for the rest.
    `variant` is a suffix of the weights' files, such as "fp16". `options` go to diffusers' own
    `from_pretrained`, and a part that is among them is not loaded.
    """
    parts = {}
    # The subfolders of the denoisers, and of any other part that we wrote.
    for folder in converted_parts(root):
        # An early pipeline has no subfolders. `folder` is then "", and its index names the part.
        name = folder or sole_part(root) or ""
        is_given_by_user = name in options
        if not is_given_by_user:
            path = weights_of_variant(root / folder, variant)
            dtype = dtypes.get(name, dtypes["default"])
            parts[name] = _model_in(
                path,
                dtype,
                # A device map is applied below, once diffusers has worked it out.
                _Placement(placement.device),
                activations,
                BuildOptions(),
                is_part=bool(folder),
            )

    # diffusers loads the other parts. It takes every placement option but `device`.
    placement_options = {
        key: value for key, value in placement._asdict().items() if value is not None
    }
    device = placement_options.pop("device", None)
    pipeline = require("diffusers", None).DiffusionPipeline.from_pretrained(
        root,
        torch_dtype=dict(dtypes),
        variant=variant or variant_of(root),  # A part may have weights in only one variant.
        **parts,
        **placement_options,
        **options,
    )
    if device_map := getattr(pipeline, "hf_device_map", None):
        for name, part in parts.items():  # diffusers moves no part that it is given.
            part.to(device_map[name] if isinstance(device_map, Mapping) else device_map)
    return pipeline if device is None else pipeline.to(device)


def _given_dtypes(dtype: object) -> dict[str, torch.dtype]:
    """Returns the user's dtype for each part of a pipeline, and under "default" for the rest."""
    given = dict(dtype) if isinstance(dtype, Mapping) else {"default": dtype}
    by_part = {"default": torch.float32} | given
    return {part: high_precision_dtype(each, "dtype") for part, each in by_part.items()}


def from_pretrained(
    name_or_folder: PathLike,
    *,
    dtype: object = None,
    device: object = None,
    activations: bool = True,
    subfolder: str | None = None,
    variant: str | None = None,
    device_map: object = None,
    max_memory: object = None,
    offload_folder: PathLike | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Returns the transformers or diffusers model, in eval mode, with its weights still quantized.

    Two kinds of weight are dequantized, with a warning: those that transformers rearranges as it
    loads, and experts that cannot be stacked under one scheme.

    `dtype` is that of the tensors that are not quantized, by default the checkpoint's. A diffusers
    pipeline's folder gives the pipeline. `device` and `activations` are as in `load`. The other
    arguments are those of the library's own `from_pretrained`, such as `revision`, `token` and
    `attn_implementation`. Code that comes with a model is run only with `trust_remote_code`.
    """
    if device is not None and device_map is not None:
        raise ArgumentError("Give either device or device_map, not both.")
    torch_dtype = options.pop("torch_dtype", None)  # As in transformers, `dtype` wins.
    dtype = dtype or torch_dtype
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    options = {key: value for key, value in options.items() if key not in _IGNORED_OPTIONS}
    # A local folder or a single file of weights. A hub name is downloaded first.
    root = located(name_or_folder, subfolder or "", variant, **hub_options)
    # A part is the subfolder of one model of a pipeline, such as "transformer". These are the parts
    # that may be quantized. Anything but a pipeline has the one part "", which is `root` itself.
    first_part = converted_parts(root)[0]
    # The index or file of that variant, such as "fp16", or else the part's folder.
    first_path = weights_of_variant(root / first_part, variant)
    if dtype is None or dtype == "auto":
        # The first part's dtype, and any that `save` recorded for each part of a pipeline.
        dtypes = {"default": own_dtype(Checkpoint(first_path)), **noted_dtypes(root)}
    else:
        dtypes = _given_dtypes(dtype)
    placement = _Placement(device, device_map, max_memory, offload_folder)
    if is_pipeline_folder(root):
        if trust_remote_code:
            options["trust_remote_code"] = True
        return _pipeline_in(root, dtypes, placement, activations, variant, options)
    folder = root if root.is_dir() else root.parent
    building = BuildOptions(trusted_folder=folder if trust_remote_code else None, settings=options)
    return _model_in(first_path, dtypes["default"], placement, activations, building, is_part=False)
