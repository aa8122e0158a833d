"""peft's adapters, which are kept beside the base model's shards in peft's own files."""

from pathlib import Path
from typing import Any

from torch import nn

from dtype_bridge._compat.torch import uncompiled
from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.reader import NOTES, Checkpoint, Value
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.json_files import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def _peft_model(model: nn.Module) -> Any:
    return uncompiled(model)


def folder_of(folder: Path, name: str) -> Path:
    return folder if name == "default" else folder / name


def note(active: dict[str, bool]) -> dict[str, dict[str, bool]]:
    """Returns the entry of the checkpoint's notes that says whether each adapter is active."""
    return {"adapters": active} if active else {}


def listed(folder: Path) -> dict[str, bool]:
    """Returns what `note` recorded there, without any adapter that has gone since."""
    try:
        active = dict(read_json(folder / NOTES)["adapters"])
    except (OSError, KeyError, TypeError, ValueError):
        return {}
    names = {"default", *[path.name for path in folder.iterdir() if not path.is_symlink()]}
    return {
        name: bool(is_active)
        for name, is_active in active.items()
        if name in names and (folder_of(folder, name) / CONFIG).exists()
    }


def stored_in(folder: Path) -> dict[str, bool]:
    """Returns whether each adapter is active, with one that the user put beside the shards."""
    default = {"default": True} if (folder / CONFIG).exists() else {}
    return default | listed(folder)


def of_model(model: nn.Module) -> dict[str, bool]:
    """Returns whether each of a model's adapters is active."""
    peft_model = _peft_model(model)
    if any(getattr(module, "merged_adapters", None) for module in peft_model.modules()):
        raise CheckpointError(
            "An adapter is merged into the weights, and loading would apply it again. "
            "Save model.merge_and_unload()."
        )
    return {name: name in peft_model.active_adapters for name in peft_model.peft_config}


def attached(model: nn.Module, folder: Path) -> Any:
    """Returns the model as a PeftModel with the folder's adapters."""
    stored = stored_in(folder)
    peft = require("peft", None)
    active = [name for name, is_active in stored.items() if is_active]
    inactive = [name for name, is_active in stored.items() if not is_active]
    first, *others = active + inactive
    peft_model = peft.PeftModel.from_pretrained(model, folder_of(folder, first), first)
    for name in others:
        peft_model.load_adapter(folder_of(folder, name), name)
    if len(active) > 1:
        peft_model.base_model.set_adapter(active, inference_mode=True)
    return peft_model


def write(model: nn.Module, draft: Path) -> None:
    _peft_model(model).save_pretrained(draft, save_embedding_layers=False)
    (draft / "README.md").unlink(missing_ok=True)  # A blank model card, in place of the user's.


def _shapes(tensors: dict[str, Value]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def read(model: nn.Module, folder: Path) -> dict[str, dict[str, Value]] | None:
    """Returns each adapter's tensors, or None if they have no files, as in version 1."""
    peft_model = _peft_model(model)
    files = {name: folder_of(folder, name) / WEIGHTS for name in peft_model.peft_config}
    if not any(file.exists() for file in files.values()):
        return None
    states = {}
    for name, file in files.items():
        states[name] = dict(Checkpoint(file))
        peft = require("peft", "peft")
        expected = peft.get_peft_model_state_dict(
            peft_model, None, name, save_embedding_layers=False
        )
        if _shapes(states[name]) != _shapes(expected):
            raise CheckpointError(f"{file} is not an adapter like the model's {name!r}.")
    return states


def put(model: nn.Module, states: dict[str, dict[str, Value]]) -> None:
    """Loads what `read` returned into the model."""
    peft_model = _peft_model(model)
    on_meta = any(parameter.is_meta for parameter in peft_model.parameters())
    for name, state in states.items():
        peft = require("peft", "peft")
        peft.set_peft_model_state_dict(peft_model, state, name, low_cpu_mem_usage=on_meta)
