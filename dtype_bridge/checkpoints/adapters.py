"""peft's adapters, which are kept beside the base model's shards in peft's own files."""

from pathlib import Path
from typing import Any

from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.shards import CheckpointError
from dtype_bridge.dtypes.libraries import require

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def _peft_model(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def write(model: Any, draft: Path) -> None:
    _peft_model(model).save_pretrained(draft, save_embedding_layers=False)
    (draft / "README.md").unlink(missing_ok=True)  # A blank model card, in place of the user's.


def read(model: Any, folder: Path) -> dict[str, Any] | None:
    """Each adapter's tensors. None if the folder has none apart, as version 1's do not."""
    model, found = _peft_model(model), {}
    files = {
        name: folder / ("" if name == "default" else name) / WEIGHTS for name in model.peft_config
    }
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
