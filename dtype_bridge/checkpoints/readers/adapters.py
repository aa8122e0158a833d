"""peft's adapters, which are kept beside the base model's shards in peft's own files.

Our notes are dtype_bridge.json, which lists the adapters that we wrote with the base model.
"""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from dtype_bridge._compat.distributed import is_dtensor
from dtype_bridge._compat.torch import own_tensors, uncompiled
from dtype_bridge.checkpoints.reader import NOTES, Checkpoint
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.conversion import restore
from dtype_bridge.models.model_source import converted_weights
from dtype_bridge.models.plans.disk_names import unwrapped
from dtype_bridge.plumbing.json_files import read_json
from dtype_bridge.plumbing.module_names import joined

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def _peft_model(model: nn.Module) -> Any:
    """Returns the model without torch.compile's wrapper, typed for peft's own attributes."""
    return uncompiled(model)


def folder_of(folder: Path, name: str) -> Path:
    """Returns the folder that holds the files of the adapter with this name."""
    return folder if name == "default" else folder / name


def note(active: dict[str, bool]) -> dict[str, dict[str, bool]]:
    """Returns the entry of the checkpoint's notes that says whether each adapter is active.

    Without adapters it returns {}.
    """
    return {"adapters": active} if active else {}


def listed(folder: Path) -> dict[str, bool]:
    """Returns the adapters that we wrote in a folder, as {name: whether it is active}.

    dtype_bridge.json lists them, and one whose config has since been removed is left out. It
    returns {} if that file is missing or damaged.
    """
    try:
        active = dict(read_json(folder / NOTES)["adapters"])
    except (OSError, KeyError, TypeError, ValueError):
        return {}
    # The default adapter lies in the folder itself, and any other in a subfolder of its name.
    names = {"default", *[path.name for path in folder.iterdir() if not path.is_symlink()]}
    return {
        name: bool(is_active)
        for name, is_active in active.items()
        if name in names and (folder_of(folder, name) / CONFIG).exists()
    }


def stored_in(folder: Path) -> dict[str, bool]:
    """Returns all the adapters in a folder, as {name: whether it is active}.

    Those are the ones that we wrote, and any that the user has put at the folder's top level, which
    counts as an active "default".
    """
    default = {"default": True} if (folder / CONFIG).exists() else {}
    return default | listed(folder)


def _active_names(peft_model: Any) -> list[str]:
    active = peft_model.active_adapters  # transformers has a method where peft has a property.
    return active() if callable(active) else active


def _is_rescaled(layer: Any) -> bool:
    """Returns whether a layer's LoRA strength was changed from what its alpha and rank give."""
    # peft keeps `lora_alpha`, `scaling` and `r` as dicts by the adapter's name.
    for name, alpha in getattr(layer, "lora_alpha", {}).items():
        scaling = layer.scaling.get(name)
        rank = layer.r.get(name)
        if not (isinstance(scaling, float) and rank):
            continue
        usual_scalings = alpha / rank, alpha / rank**0.5, alpha  # LoRA, rsLoRA, and no division.
        if not any(math.isclose(scaling, usual) for usual in usual_scalings):
            return True
    return False


def of_model(model: nn.Module) -> dict[str, bool]:
    """Returns whether each of a model's adapters is active.

    Raises if one is merged, disabled or rescaled, which peft's files cannot record.
    """
    peft_model = _peft_model(model)
    # Only the layers that peft has adapted have this attribute.
    layers = [module for module in peft_model.modules() if hasattr(module, "adapter_layer_names")]
    if any(getattr(layer, "merged_adapters", None) for layer in layers):
        raise CheckpointError(
            "An adapter is merged into the weights, and loading would apply it again. "
            "Save model.merge_and_unload()."
        )
    if any(getattr(layer, "disable_adapters", None) is True for layer in layers):
        raise CheckpointError(
            "The model's adapters are disabled, and every loader would apply them. "
            "Enable them, or save the model without them: model.unload()."
        )
    if any(map(_is_rescaled, layers)):
        raise CheckpointError(
            "An adapter's strength was changed, and peft's files cannot hold that. Set it back to "
            "1 before saving, and set it again after loading."
        )
    return {name: name in _active_names(peft_model) for name in peft_model.peft_config}


def _already_initialized(config: Any) -> Any:
    """Returns a copy of an adapter's config whose initialization leaves the base weights alone.

    A string in `init_lora_weights`, such as "pissa", may change the base weights, and would do so
    again at every load. True is LoRA's plain initialization.
    """
    config = copy.copy(config)
    if isinstance(getattr(config, "init_lora_weights", None), str):
        config.init_lora_weights = True
    return config


def _dequantize_targets(model: nn.Module, config: Any) -> None:
    """Dequantizes the weights that an adapter names in target_parameters, with a warning.

    peft adds such an adapter to the parameter itself, and so would pass over quantized ones.
    """
    targets = tuple(getattr(config, "target_parameters", None) or ())
    for prefix, module in model.named_modules():
        if any(joined(prefix, weight).endswith(targets) for weight in converted_weights(module)):
            restore(module)  # It becomes an ordinary layer, with dequantized weights.
            message = "The weights that an adapter names in target_parameters are held dequantized."
            warnings.warn(message, stacklevel=2)


def _inference_config(folder: Path, name: str, was_saved_with_base: bool) -> Any:
    """Returns the config with which a stored adapter is loaded for inference."""
    config = require("peft", None).PeftConfig.from_pretrained(folder_of(folder, name))
    if was_saved_with_base:  # The stored base weights have any change that it made to them.
        config = _already_initialized(config)
    config.inference_mode = True
    return config


def attached(model: nn.Module, folder: Path) -> Any:
    """Returns the model as a PeftModel with the folder's adapters.

    The folder must have at least one. They are loaded for inference.
    """
    stored = stored_in(folder)  # Whether each adapter is active, by its name.
    saved_with_base = listed(folder)  # Those that we wrote, and not the user.
    peft = require("peft", None)
    active = [name for name, is_active in stored.items() if is_active]
    inactive = [name for name, is_active in stored.items() if not is_active]
    peft_model = None
    for name in active + inactive:  # peft makes the first that it loads the active one.
        config = _inference_config(folder, name, was_saved_with_base=name in saved_with_base)
        # Only for an adapter with `target_parameters`, which peft cannot add to quantized weights.
        _dequantize_targets(model, config)
        if peft_model is None:
            peft_model = peft.PeftModel.from_pretrained(
                model, folder_of(folder, name), name, config=config
            )
        else:
            peft_model.add_adapter(name, config)
            peft_model.load_adapter(folder_of(folder, name), name)
    assert peft_model is not None
    if len(active) > 1:
        peft_model.base_model.set_adapter(active, inference_mode=True)
    return peft_model


def injected(model: Any, folder: Path) -> Any:
    """Returns the model itself with the folder's adapters, as a pipeline expects of its parts."""
    stored = stored_in(folder)  # Whether each adapter is active, by its name.
    peft = require("peft", None)
    # First the adapters' layers are added, in a way that leaves the base weights unchanged.
    for name in stored:
        config = _already_initialized(peft.PeftConfig.from_pretrained(folder_of(folder, name)))
        _dequantize_targets(model, config)
        model.add_adapter(config, name)

    # Then their stored tensors are loaded into them.
    put(model, read(model, folder) or {})
    model.set_adapter([name for name, is_active in stored.items() if is_active])
    return model.eval()


def _key_prefix(peft_model: Any) -> str:
    """Returns the prefix that keys have in peft's files but not in this model's state dict.

    A PeftModel's keys have it already. Those of a model with injected adapters do not.
    """
    is_peft_model = hasattr(type(peft_model), "get_base_model")
    return "" if is_peft_model else "base_model.model."


def _tensors_of(
    peft_model: Any, name: str, state: dict[str, Tensor] | None = None
) -> dict[str, Any]:
    """Returns the tensors of the adapter `name`, under the keys that they have in peft's file.

    They are picked from `state`, or if that is None, from the model's own state dict.
    """
    peft = require("peft", "peft")
    tensors = peft.get_peft_model_state_dict(peft_model, state, name, save_embedding_layers=False)
    return {_key_prefix(peft_model) + key: tensor for key, tensor in tensors.items()}


def _write_config(model: nn.Module, config: Any, folder: Path) -> None:
    """Writes one adapter's adapter_config.json, for inference on the base weights as saved."""
    saved_config = _already_initialized(config)
    saved_config.inference_mode = True
    base_class = type(unwrapped(model))  # With no task, AutoPeftModel goes by this.
    origin = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
    saved_config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)


def _write_weights(tensors: dict[str, Tensor], folder: Path) -> None:
    """Writes one adapter's adapter_model.safetensors, beside the config that is there already."""
    safetensors.torch.save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    # The weights get the usual permissions, as the config did, whichever safetensors chose.
    (folder / WEIGHTS).chmod((folder / CONFIG).stat().st_mode)


def _readers_by_id(
    readers: Mapping[nn.Module, Mapping[str, Tensor]],
) -> dict[int, Callable[[], Tensor]]:
    """Returns {id(tensor): a function that reads it}, for each tensor of the modules in `readers`.

    `readers[module][key]` gives a tensor's full values, even if it is sharded or offloaded.
    """
    read_by_id: dict[int, Callable[[], Tensor]] = {}
    for module, reader in readers.items():
        for key, tensor in own_tensors(module).items():
            read_by_id[id(tensor)] = functools.partial(reader.__getitem__, key)
    return read_by_id


def write(model: nn.Module, draft: Path, readers: Mapping[nn.Module, Mapping[str, Tensor]]) -> None:
    """Writes each adapter's config and tensors as peft does.

    `readers[module][key]` gives a tensor's full values, even if it is sharded or offloaded.

    The files go into `draft`, the folder that is being built: those of the "default" adapter at its
    top level, and any other's in a subfolder of its name.
    """
    peft_model = _peft_model(model)
    read_by_id = _readers_by_id(readers)
    state = peft_model.state_dict(keep_vars=True)  # The tensors themselves, so their ids match.
    # Only one rank runs this, so peft must not find sharded tensors, which it would try to gather.
    sharded_keys = [key for key, tensor in state.items() if is_dtensor(tensor)]
    for key in sharded_keys:
        read_whole = read_by_id[id(state[key])]
        state[key] = read_whole()

    for name, config in peft_model.peft_config.items():
        folder = folder_of(draft, name)
        _write_config(model, config, folder)
        copies = {}
        for key, tensor in _tensors_of(peft_model, name, state).items():
            # A tensor that was gathered above, or that peft has made, has its values already.
            read_whole = read_by_id.get(id(tensor), tensor.detach)
            # safetensors refuses tensors that share memory, hence the clone.
            copies[key] = read_whole().cpu().contiguous().clone()
        _write_weights(copies, folder)


def _shapes(tensors: dict[str, Value]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def read(model: nn.Module, folder: Path) -> dict[str, dict[str, Value]] | None:
    """Returns the stored tensors of each of the model's adapters, or None if none has a file.

    Raises if a file's names or shapes are not those of the model's adapter.

    Version 1 of our format wrote no such files, and kept the adapters among the model's tensors.
    """
    peft_model = _peft_model(model)
    files = {name: folder_of(folder, name) / WEIGHTS for name in peft_model.peft_config}
    if not any(file.exists() for file in files.values()):
        return None
    states = {}
    for name, file in files.items():
        states[name] = dict(Checkpoint(file))
        if _shapes(states[name]) != _shapes(_tensors_of(peft_model, name)):
            raise CheckpointError(f"{file} is not an adapter like the model's {name!r}.")
    return states


def put(model: nn.Module, states: dict[str, dict[str, Value]]) -> None:
    """Loads tensors into the model's adapters. `states` is {adapter: {key in its file: tensor}}."""
    peft_model = _peft_model(model)
    on_meta = any(parameter.is_meta for parameter in peft_model.parameters())
    for name, state in states.items():
        peft = require("peft", "peft")
        own = {key.removeprefix(_key_prefix(peft_model)): value for key, value in state.items()}
        # With `low_cpu_mem_usage`, peft assigns the tensors: nothing can be copied into meta ones.
        peft.set_peft_model_state_dict(peft_model, own, name, low_cpu_mem_usage=on_meta)
