"""peft's adapters, which are kept beside the base model's shards in peft's own files."""

from pathlib import Path
from typing import Any

from dtype_bridge._compat.torch import uncompiled
from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.reader import NOTES, Checkpoint
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.json_files import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def _peft_model(model: Any) -> Any:
    return uncompiled(model)


def folder_of(folder: Path, name: str) -> Path:
    return folder if name == "default" else folder / name


def note(active: dict[str, bool]) -> dict[str, Any]:
    """For the checkpoint's notes: the names of its own adapters, and whether each is active."""
    return {"adapters": active} if active else {}


def listed(folder: Path) -> dict[str, bool]:
    """What `note` recorded there, without any adapter that has gone since."""
    try:
        active = dict(read_json(folder / NOTES)["adapters"])
    except (OSError, KeyError, TypeError, ValueError):
        return {}
    names = {"default", *[p.name for p in folder.iterdir() if not p.is_symlink()]}
    return {
        name: bool(is_active)
        for name, is_active in active.items()
        if name in names and (folder_of(folder, name) / CONFIG).exists()
    }


def stored_in(folder: Path) -> dict[str, bool]:
    """Loaders apply an adapter beside the shards, whoever put it there."""
    return ({"default": True} if (folder / CONFIG).exists() else {}) | listed(folder)


def of_model(model: Any) -> dict[str, bool]:
    model = _peft_model(model)
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise CheckpointError(
            "An adapter is merged into the weights, and loading would apply it again. "
            "Save model.merge_and_unload()."
        )
    return {name: name in model.active_adapters for name in model.peft_config}


def attached(model: Any, folder: Path) -> Any:
    """The model as a PeftModel with the folder's adapters."""
    stored, peft = stored_in(folder), require("peft", None)
    first, *others = sorted(stored, key=lambda name: not stored[name])
    model = peft.PeftModel.from_pretrained(model, folder_of(folder, first), first)
    for name in others:
        model.load_adapter(folder_of(folder, name), name)
    if sum(stored.values()) > 1:
        model.base_model.set_adapter([name for name in stored if stored[name]], inference_mode=True)
    return model


def write(model: Any, draft: Path) -> None:
    _peft_model(model).save_pretrained(draft, save_embedding_layers=False)
    (draft / "README.md").unlink(missing_ok=True)  # A blank model card, in place of the user's.


def read(model: Any, folder: Path) -> dict[str, Any] | None:
    """Each adapter's tensors. None if the folder has none apart, as version 1's do not."""
    model, found = _peft_model(model), {}
    files = {name: folder_of(folder, name) / WEIGHTS for name in model.peft_config}
    if not any(file.exists() for file in files.values()):
        return None
    for name, file in files.items():
        found[name] = dict(Checkpoint(file))
        wanted = require("peft", "peft").get_peft_model_state_dict(
            model, None, name, save_embedding_layers=False
        )
        if {k: t.shape for k, t in wanted.items()} != {k: t.shape for k, t in found[name].items()}:
            raise CheckpointError(f"{file} is not an adapter like the model's {name!r}.")
    return found


def put(model: Any, adapters: dict[str, Any]) -> None:
    model = _peft_model(model)
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    for name, state in adapters.items():
        require("peft", "peft").set_peft_model_state_dict(
            model, state, name, low_cpu_mem_usage=on_meta
        )
