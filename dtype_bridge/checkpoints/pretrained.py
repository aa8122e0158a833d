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


class _LoadRequest(NamedTuple):
    """What the user asked `from_pretrained` for, once the folder is found."""

    dtypes: Mapping[str, torch.dtype]  # By the name of a pipeline's part, or else "default".
    placement: _Placement
    activations: bool  # Whether inputs are quantized as the config says.
    variant: str | None  # A suffix of the weights' files, such as "fp16".
    trust_remote_code: bool
    library_options: Mapping[str, Any]


def _base_model_in(checkpoint: Checkpoint, request: _LoadRequest, part: str = "default") -> Any:
    """Builds, fills, places and returns the model of one checkpoint, without any adapters.

    `part` is the model's name in a diffusers pipeline, and only selects its dtype.
    """
    folder = checkpoint._folder
    dtype = request.dtypes.get(part, request.dtypes["default"])
    trusted_folder = folder if request.trust_remote_code else None
    building = BuildOptions(trusted_folder, settings=request.library_options)
    model = blank_model(checkpoint.config, dtype, building)

    device, device_map, max_memory, offload_folder = request.placement
    load_base(model, checkpoint, device, request.activations)
    if device_map is not None:
        accelerate.dispatch(model, device_map, max_memory, offload_folder)

    if not is_diffusers(checkpoint.config):
        model.config.name_or_path = str(folder.resolve())  # `save` looks for the tokenizer there.
    if (folder / "generation_config.json").exists() and hasattr(model, "generation_config"):
        transformers = require("transformers", None)
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _model_in(
    path: Path, request: _LoadRequest, part: str = "default", in_place: bool = False
) -> Any:
    """Returns the model of one checkpoint.

    If the folder has peft adapters, the model is wrapped in a PeftModel. With `in_place`, they are
    added to the model itself instead. `part` is its name in a pipeline, and selects its dtype.
    """
    checkpoint = Checkpoint(path)
    model = _base_model_in(checkpoint, request, part)
    folder = checkpoint._folder
    if not adapters.stored_in(folder):
        return model
    return adapters.injected(model, folder) if in_place else adapters.attached(model, folder)


def _our_parts(root: Path, request: _LoadRequest) -> dict[str, Any]:
    """Loads a pipeline's denoisers and any other model of it that we wrote, by their names."""
    # The options are for the pipeline, and a device map applies once diffusers has worked it out.
    for_part = request._replace(placement=_Placement(request.placement.device), library_options={})
    parts = {}
    for subfolder in converted_parts(root):
        # An early pipeline has no subfolders. `subfolder` is then "", and its index names the part.
        name = subfolder or sole_part(root) or ""
        is_given_by_user = name in request.library_options
        if not is_given_by_user:
            path = weights_of_variant(root / subfolder, request.variant)
            parts[name] = _model_in(path, for_part, part=name, in_place=bool(subfolder))
    return parts


def _options_for_diffusers(request: _LoadRequest) -> dict[str, Any]:
    """Returns the user's options that diffusers takes, which are all but `device`."""
    options = dict(request.library_options)
    for name, value in request.placement._asdict().items():
        if value is not None and name != "device":
            options[name] = value
    if request.trust_remote_code:
        options["trust_remote_code"] = True
    return options


def _pipeline_in(root: Path, request: _LoadRequest) -> Any:
    """Returns the pipeline. We load its converted parts, and diffusers the rest."""
    our_parts = _our_parts(root, request)
    pipeline = require("diffusers", None).DiffusionPipeline.from_pretrained(
        root,
        torch_dtype=dict(request.dtypes),
        variant=request.variant or variant_of(root),  # A part may have weights in only one variant.
        **our_parts,
        **_options_for_diffusers(request),
    )
    if device_map := getattr(pipeline, "hf_device_map", None):
        for name, part in our_parts.items():  # diffusers moves no part that it is given.
            part.to(device_map[name] if isinstance(device_map, Mapping) else device_map)
    device = request.placement.device
    return pipeline if device is None else pipeline.to(device)


def _stored_dtypes(root: Path, variant: str | None) -> dict[str, torch.dtype]:
    """Returns the dtypes to load in if the user gives none, by the name of a pipeline's part.

    A part has an entry if `save` recorded its dtype. The entry "default" is for any other model,
    and is the dtype of the checkpoint, or of a pipeline's first denoiser.
    """
    first_part = converted_parts(root)[0]  # It is "" for anything but a pipeline.
    first_checkpoint = Checkpoint(weights_of_variant(root / first_part, variant))
    return {"default": own_dtype(first_checkpoint), **noted_dtypes(root)}


def _given_dtypes(dtype: object) -> dict[str, torch.dtype]:
    """Returns the user's `dtype` by the name of a pipeline's part, with "default" for the rest.

    `dtype` is one dtype for all, or such a mapping already, whose "default" is float32 if absent.
    """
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
    library_options = {key: options[key] for key in options if key not in _IGNORED_OPTIONS}
    # A local folder or a single file of weights. A hub name is downloaded first.
    root = located(name_or_folder, subfolder or "", variant, **hub_options)
    keeps_stored_dtype = dtype is None or dtype == "auto"
    request = _LoadRequest(
        dtypes=_stored_dtypes(root, variant) if keeps_stored_dtype else _given_dtypes(dtype),
        placement=_Placement(device, device_map, max_memory, offload_folder),
        activations=activations,
        variant=variant,
        trust_remote_code=trust_remote_code,
        library_options=library_options,
    )
    if is_pipeline_folder(root):
        return _pipeline_in(root, request)
    return _model_in(weights_of_variant(root, variant), request)
