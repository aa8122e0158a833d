"""open: a checkpoint as a lazy mapping."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import CheckpointError, Shards, blaming
from dtype_bridge.checkpoints.publishers import PUBLISHERS, comfyui
from dtype_bridge.checkpoints.publishers.unclaimed import check_accounted_for
from dtype_bridge.checkpoints.publishers.weight_layout import Weight
from dtype_bridge.dtypes.registry import named
from dtype_bridge.models.json_files import PathLike, as_path, read_json
from dtype_bridge.models.plans.hf_config import Choice, find_block, read_recipe
from dtype_bridge.models.plans.patterns import composed
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import TORCH_DTYPES, WIDE_FLOATS

# Ours, beside what the layout defines: the format's version, the global scales that do not survive
# being stored as their reciprocals, and each layer's `compute`. Version 2 added the last of those,
# and names a transformers model's tensors as transformers does on disk.
NOTES, VERSION = "dtype_bridge.json", 2
Value = Tensor | QuantizedTensor


def wide_dtype(name: object) -> torch.dtype | None:
    record = named(str(name))
    dtype = TORCH_DTYPES.get(record.name) if record else None
    return dtype if dtype in WIDE_FLOATS else None


class Checkpoint(Mapping[str, Value]):
    """Made by `open`. A quantized weight goes by the name that it has in the model."""

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path)
        self._shards = Shards(self._path)
        self._folder = self._path if self._path.is_dir() else self._path.parent
        with blaming(self._folder):
            self._read_config()
        self._quantized: dict[str, Weight] = {}
        for publisher in PUBLISHERS:
            for weight in publisher.weights(
                self._shards, self._recipe.method if self._recipe else ""
            ):
                self._quantized.setdefault(weight.name, weight)
        taken = {name for weight in self._quantized.values() for name in weight.tensors}
        rest = [name for name in self._shards.headers if name not in taken]
        plain = [name for name in rest if name.rpartition(".")[2] not in comfyui.MARKERS]
        scaled = bool(self._recipe or self._quantized or len(plain) < len(rest))
        check_accounted_for(plain, self._shards.headers, self._quantized, scaled)
        names = sorted([*plain, *self._quantized])
        self._described = {name: self._get(name, self._placeholder) for name in names}
        self._cross_check()
        for file in self._shards.files:  # The config was read in between.
            self._shards.check_unchanged(file)

    def _read_config(self) -> None:
        config, notes = self._folder / "config.json", self._folder / NOTES
        self.config: dict[str, Any] = read_json(config) if config.exists() else {}
        self._block = find_block(self._folder)
        self._recipe = (
            None if self._block is None else read_recipe({"quantization_config": self._block})
        )
        self._notes = read_json(notes) if notes.exists() else {}
        if notes.exists() and self._notes.get("version") not in (1, VERSION):
            raise CheckpointError(
                f"{NOTES} has version {self._notes.get('version')!r}. Upgrade dtype_bridge."
            )
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        self._dtype = wide_dtype(stated) or torch.bfloat16

    def _noted(self, section: str, name: str) -> Any:
        found = self._notes.get(section)
        return found.get(name) if isinstance(found, dict) else None

    def _choice(self, name: str, spellings: Sequence[str] = ()) -> Choice:
        """What the config says of a weight's layer."""
        names = [composed(name.rpartition(".")[0]), *spellings]
        return self._recipe.choose(names, ["Linear"]) if self._recipe else {}

    def _cross_check(self) -> None:
        for name in self._quantized:
            said, q = self._choice(name).get("scheme"), self._described[name]
            assert isinstance(q, QuantizedTensor)
            if (
                said
                and q.ndim == 2
                and (said.element, said.block) != (q.scheme.element, q.scheme.block)
            ):
                warnings.warn(
                    f"The config says that {name} is {said}, but its tensors are {q.scheme}. "
                    "The tensors decide.",
                    stacklevel=4,
                )
                return

    def _placeholder(self, name: str) -> Tensor:
        is_shape = name.endswith("weight_shape")
        if is_shape and self._shards.headers[name].nbytes > 512:
            raise CheckpointError(f"{name} is too long to be a shape.")
        return self._shards.read(name) if is_shape else self._shards.placeholder(name)

    def _get(self, name: str, read: Callable[[str], Tensor]) -> Value:
        if (weight := self._quantized.get(name)) is None:
            return read(name)
        with blaming(name):
            tensors = [None if stored is None else read(stored) for stored in weight.tensors]
            return weight.read(self._choice(name).get("scheme"), *tensors)._with(dtype=self._dtype)

    def _exactly(self, name: str, scale: Tensor) -> Tensor:
        """The noted global scale, unless the tensors have changed since it was noted."""
        noted = self._noted("global_scales", name)
        if not isinstance(noted, float) or scale.dim():
            return scale
        exact = torch.tensor(noted, dtype=torch.float32, device="cpu")
        return exact if exact.reciprocal().reciprocal() == scale else scale

    def describe(self, name: str) -> Value:
        """The tensor on the meta device: its shape, dtype, scheme and bytes, with nothing read."""
        return self._described[name]

    def __getitem__(self, name: str) -> Value:
        if name not in self._described:
            raise KeyError(name)
        found = self._get(name, self._shards.read)
        if isinstance(found, QuantizedTensor) and found.global_scale is not None:
            return found._with(global_scale=self._exactly(name, found.global_scale))
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._described

    def __iter__(self) -> Iterator[str]:
        return iter(self._described)

    def __len__(self) -> int:
        return len(self._described)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *error: object) -> None:
        self._shards.close()

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._path)!r}, {len(self)} tensors)"


def open(path: PathLike) -> Checkpoint:
    """Reads the headers of a safetensors file or folder. A tensor is read when it is asked for."""
    return Checkpoint(path)
