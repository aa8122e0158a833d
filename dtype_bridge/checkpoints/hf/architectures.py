"""The model that a config describes, with no weights. transformers or diffusers builds it."""

import contextlib
import importlib.util
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.plans.hf_config import without_block


def is_diffusers(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config


def library_of(config: Mapping[str, Any]) -> str:
    return "diffusers" if is_diffusers(config) else "transformers"


def model_class(config: Mapping[str, Any]) -> Any:
    """Only classes that the library itself holds: no code from a checkpoint is run."""
    library = library_of(config)
    listed = config.get("architectures")
    name = config.get("_class_name") or (listed[0] if isinstance(listed, list) and listed else None)
    if not isinstance(name, str):
        raise CheckpointError(
            "The config.json names no architecture. Build the model, and call load."
        )
    module = require(library, library)
    cls = getattr(module, name, None)
    if cls is None and config.get("model_type") in getattr(module, "CONFIG_MAPPING", ()):
        names = hf.class_names_for(config["model_type"])  # The class may have been renamed.
        task = name.rpartition("For")[2]
        cls = next((getattr(module, n) for n in names if n.endswith(f"For{task}")), None)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise CheckpointError(f"{library} has no model {name}. Build the model, and call load.")
    return cls


@contextlib.contextmanager
def _meta_parameters() -> Iterator[None]:
    """diffusers computes buffers as it builds a model, and has no way to compute them again."""

    def moved(module: nn.Module, name: str, p: nn.Parameter) -> nn.Parameter:
        return p if p.is_meta else nn.Parameter(p.to("meta"), p.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(moved):  # type: ignore[arg-type]
        yield


def blank_model(config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    cls, plain = model_class(config), without_block(config)
    if is_diffusers(config):
        with _meta_parameters():
            model = cls.from_config(plain)
        kept = hf.float32_modules(model)
    else:
        with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
            # Only from a file does transformers read its own spelling of infinity.
            (file := Path(folder, "config.json")).write_text(json.dumps(plain))
            model = hf.model_from_config_file(cls, file, dtype)
        kept = hf.strict_float32_modules(model)
        if dtype == torch.float16:
            kept += hf.float32_modules(model)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            is_kept = any(f".{part}." in f".{name}." for part in kept)
            parameter.data = parameter.data.to(torch.float32 if is_kept else dtype)
    return model.eval()


def known_model(config: Mapping[str, Any]) -> Any:
    """A transformers model, if transformers is installed and can build it. Otherwise None."""
    if "architectures" not in config or importlib.util.find_spec("transformers") is None:
        return None
    try:
        return blank_model(config, torch.bfloat16)
    except Exception:  # A config that its classes do not expect fails in any way.
        return None
