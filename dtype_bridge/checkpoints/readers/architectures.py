"""The model that a config describes, with no weights. transformers or diffusers builds it."""

import contextlib
import importlib.util
import json
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.layouts.config import without_quantization_config


def is_diffusers(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config


def library_of(config: Mapping[str, Any]) -> str:
    return "diffusers" if is_diffusers(config) else "transformers"


def is_causal(config: Mapping[str, Any]) -> bool:
    """Returns whether the config is a decoder-only language model's."""
    architectures = str(config.get("architectures"))
    return "ForCausalLM" in architectures or "LMHeadModel" in architectures


def stated_dtype(config: Mapping[str, Any]) -> object:
    return config.get("dtype") or config.get("torch_dtype")


def _remote_code_class(config: Mapping[str, Any], name: str, folder: Path) -> Any:
    """Imports and returns the class of this name from the model's own code in `folder`.

    Returns None if the config's auto_map names no such class.
    """
    auto_map = config.get("auto_map")
    references = auto_map.values() if isinstance(auto_map, dict) else ()
    for reference in references:
        if isinstance(reference, str) and reference.endswith(f".{name}"):
            modules = require("transformers.dynamic_module_utils", "transformers")
            return modules.get_class_from_dynamic_module(reference, folder)
    return None


def _class_name(config: Mapping[str, Any]) -> str:
    """Returns the name of the model's class. Raises if the config names none."""
    name = config.get("_class_name")  # diffusers' key.
    architectures = config.get("architectures")  # transformers' key.
    if not name and isinstance(architectures, list) and architectures:
        name = architectures[0]
    if not isinstance(name, str):
        raise CheckpointError(
            "The config.json names no architecture. Build the model, and call load."
        )
    return name


def _renamed_class(config: Mapping[str, Any], name: str, library_module: Any) -> Any:
    """Returns the library's class for the config's model type and the task in `name`, or None.

    This finds a class that has been renamed since the config was written.
    """
    known_model_types = getattr(library_module, "CONFIG_MAPPING", ())
    if config.get("model_type") not in known_model_types:
        return None
    task = name.rpartition("For")[2]  # Such as "CausalLM".
    for candidate in hf.class_names_for(config["model_type"]):
        if candidate.endswith(f"For{task}"):
            return getattr(library_module, candidate)
    return None


def model_class(config: Mapping[str, Any], trusted_folder: Path | None = None) -> Any:
    """Returns the library's class for a config. Only the code of a `trusted_folder` is ever run.

    Raises if the config names no class, or if the library lacks it.

    It tries the model's own code in `trusted_folder`, then the library's class of that name, and
    then the library's class for the same model type and task.
    """
    library = library_of(config)
    name = _class_name(config)
    library_module = require(library, library)  # Imports it, or says how to install it.
    cls = None
    if trusted_folder is not None:
        cls = _remote_code_class(config, name, trusted_folder)
    if cls is None:
        cls = getattr(library_module, name, None)
    if cls is None:
        cls = _renamed_class(config, name, library_module)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        way_out = "Build the model, and call load."
        if "auto_map" in config and trusted_folder is None:
            way_out = "To run the code that comes with it, pass trust_remote_code=True."
        raise CheckpointError(f"{library} has no model {name}. {way_out}")
    return cls


@contextlib.contextmanager
def _meta_parameters() -> Iterator[None]:
    """Puts new parameters on the meta device, but not buffers: diffusers computes those once."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    # torch's annotation says that the hook returns nothing, though it uses the result.
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


class BuildOptions(NamedTuple):
    trusted_folder: Path | None = None
    settings: Mapping[str, Any] = {}  # Such as attn_implementation, or a field of the config.


def _refuse_unused(unused: Collection[str], library: str) -> None:
    """Raises if there are any `unused` options: those of the user that `library` did not take."""
    if unused:
        raise ArgumentError(
            f"checkpoints.from_pretrained has no option {', '.join(unused)}. For all that "
            f"{library} takes, give its own from_pretrained "
            "quantization_config=DTypeBridgeConfig()."
        )


def _diffusers_model(cls: Any, config: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Builds the model with meta parameters. Raises for a setting that diffusers does not use."""
    with _meta_parameters():
        model, unused = cls.from_config(config, return_unused_kwargs=True, **settings)
    _refuse_unused(unused.keys() & settings.keys(), "diffusers")
    return model


def _transformers_model(
    cls: Any, config: Mapping[str, Any], settings: Mapping[str, Any], dtype: torch.dtype
) -> Any:
    """Builds the model on the meta device. Raises for a setting that its config does not use."""
    with tempfile.TemporaryDirectory() as folder:
        # Only from a file does transformers read its own spelling of infinity.
        Path(folder, "config.json").write_text(json.dumps(config))
        parsed, unused = cls.config_class.from_pretrained(
            folder, return_unused_kwargs=True, **settings
        )
    _refuse_unused(unused.keys() & settings.keys(), "transformers")
    parsed.name_or_path = ""  # It must not name the temporary folder.
    with torch.device("meta"):
        return hf.model_from_config(cls, parsed, dtype)


def _cast_parameters(model: nn.Module, dtype: torch.dtype, float32_modules: list[str]) -> None:
    """Casts the floating parameters to `dtype`, and those in `float32_modules` to float32."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            # The dots make it match whole parts of a name: "wo" matches "mlp.wo.weight".
            stays_float32 = any(f".{module}." in f".{name}." for module in float32_modules)
            parameter.data = parameter.data.to(torch.float32 if stays_float32 else dtype)


def _build_blank(config: Mapping[str, Any], dtype: torch.dtype, options: BuildOptions) -> Any:
    """Returns the config's model in eval mode, with its parameters on the meta device.

    They have `dtype`, but for the modules that the model's class keeps in float32. transformers has
    two lists of those: a strict one for every dtype, and another only for float16.
    """
    cls = model_class(config, options.trusted_folder)
    plain_config = without_quantization_config(config)
    if is_diffusers(config):
        model = _diffusers_model(cls, plain_config, options.settings)
        float32_modules = hf.float32_modules(model)
    else:
        model = _transformers_model(cls, plain_config, options.settings, dtype)
        float32_modules = hf.strict_float32_modules(model)
        if dtype == torch.float16:
            float32_modules += hf.float32_modules(model)
    _cast_parameters(model, dtype, float32_modules)
    return model.eval()


def _can_build(config: Mapping[str, Any], dtype: torch.dtype, options: BuildOptions) -> bool:
    try:
        _build_blank(config, dtype, options)
    except Exception:
        return False
    return True


def _fields_at_fault(
    config: Mapping[str, Any], dtype: torch.dtype, options: BuildOptions
) -> list[str]:
    """Returns "field=value" for each field of the config without which the model can be built."""
    suspects = []
    for field, value in config.items():
        other_fields = {key: other for key, other in config.items() if key != field}
        if _can_build(other_fields, dtype, options):
            suspects.append(f"{field}={value!r:.60}")
    return suspects


def blank_model(
    config: Mapping[str, Any], dtype: torch.dtype, options: BuildOptions | None = None
) -> Any:
    """Returns the config's model in eval mode, with its parameters on the meta device.

    If it cannot be built, the error names the fields without which it could.
    """
    options = options or BuildOptions()
    model_class(config, options.trusted_folder)  # A missing class raises its own error here.
    try:
        return _build_blank(config, dtype, options)
    except ArgumentError:
        raise
    except Exception as error:  # A config that its classes do not expect fails in any way.
        suspects = _fields_at_fault(config, dtype, options)
        where = f", at {' or '.join(suspects)}" if suspects else ""
        raise CheckpointError(
            f"{library_of(config)} cannot build the model of this config.json{where}: "
            f"{type(error).__name__}: {error}"
        ) from error


def known_model(config: Mapping[str, Any], dtype: torch.dtype = torch.bfloat16) -> Any:
    """Returns a blank model if its library is installed and can build it, and otherwise None."""
    names_class = "architectures" in config or is_diffusers(config)
    if not names_class or importlib.util.find_spec(library_of(config)) is None:
        return None
    try:
        return _build_blank(config, dtype, BuildOptions())
    except Exception:  # A config that its classes do not expect fails in any way.
        return None
