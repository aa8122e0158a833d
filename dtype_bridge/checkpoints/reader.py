"""open: a checkpoint as a lazy mapping."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.checkpoints.layouts.layout import Layout, assemble, find_layout
from dtype_bridge.checkpoints.shards import CheckpointError, Shards
from dtype_bridge.dtypes.errors import DTypeBridgeError
from dtype_bridge.dtypes.registry import named
from dtype_bridge.models.files import PathLike, as_path, read_json
from dtype_bridge.models.plans.hf_config import find_block, read_recipe
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import TORCH_DTYPES, WIDE_FLOATS

# Ours, beside what compressed-tensors defines: the format's version, and the global scales that
# do not survive being stored as their reciprocals.
NOTES, VERSION = "dtype_bridge.json", 1
_STRAYS = (
    "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "weight_packed",
    "weight_g_idx", "qweight",
)  # fmt: skip


@contextlib.contextmanager
def blaming(place: object) -> Iterator[None]:
    """Any of our errors becomes a CheckpointError that begins with the place."""
    try:
        yield
    except DTypeBridgeError as error:
        raise CheckpointError(f"{place}: {error}") from error


class Checkpoint(Mapping[str, Tensor | QuantizedTensor]):
    """Made by `open`. A quantized weight goes by the name that it has in the model."""

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path)
        self._shards = Shards(self._path)
        self._folder = self._path if self._path.is_dir() else self._path.parent
        with blaming(self._folder):
            self._read_config()
        headers = self._shards.headers
        self._quantized: dict[str, tuple[Layout, str]] = {}
        plain = dict.fromkeys(sorted(headers))
        for name in headers:
            if found := find_layout(name, headers):
                layout, stem = found
                self._quantized[layout.name(stem)] = found
                for suffix in layout.suffixes():
                    plain.pop(stem + suffix, None)
        self._check_complete(plain)
        self._names = dict.fromkeys(sorted([*plain, *self._quantized]))
        self._described = {name: self._get(name, self._placeholder) for name in self._names}
        self._cross_check()

    def _read_config(self) -> None:
        config, notes = self._folder / "config.json", self._folder / NOTES
        self.config: dict[str, Any] = read_json(config) if config.exists() else {}
        block = find_block(self._folder)
        self._recipe = None if block is None else read_recipe({"quantization_config": block})
        ours = read_json(notes) if notes.exists() else {"version": VERSION}
        if ours.get("version") != VERSION:
            raise CheckpointError(
                f"{NOTES} has version {ours.get('version')!r}. Upgrade dtype_bridge."
            )
        noted = ours.get("global_scales")
        self._exact = noted if isinstance(noted, dict) else {}
        record = named(str(self.config.get("dtype") or self.config.get("torch_dtype")))
        dtype = TORCH_DTYPES.get(record.name) if record else None
        self._dtype = dtype if dtype is not None and dtype in WIDE_FLOATS else torch.bfloat16

    def _choice(self, name: str) -> dict[str, Any]:
        """What the config says of a weight's layer."""
        module = name.rpartition(".")[0]
        return self._recipe.choose(module, ["Linear"]) if self._recipe else {}

    def _check_complete(self, plain: Mapping[str, None]) -> None:
        """Codes without their scales would pass for weights, and be wrong."""
        headers = self._shards.headers
        for name in plain:
            stem, _, leaf = name.rpartition(".")
            dtype, scaled = headers[name].dtype, self._recipe or self._quantized
            if stem.endswith("stored_weight"):
                raise CheckpointError(
                    f"{name} is from a converted model's state dict. Load that into a model "
                    "converted with the same plan, or write the model with checkpoints.save."
                )
            if leaf == "weight_g_idx":
                raise CheckpointError(f"{name} reorders the columns, which is not supported.")
            coded = dtype.itemsize == 1 and leaf.endswith(("weight", "_blocks", "_scales"))
            if leaf in _STRAYS or (scaled and coded) or name in self._quantized:
                beside = [
                    f"{other.rpartition('.')[2]} ({header.dtype})"
                    for other, header in headers.items()
                    if other.rpartition(".")[0] == stem
                ]
                raise CheckpointError(
                    f"{name} is part of a quantized weight whose scale or data is missing, or "
                    f"whose layout is unknown. The layer has {', '.join(beside)}."
                )

    def _cross_check(self) -> None:
        for name in self._quantized:
            said, q = self._choice(name).get("scheme"), self._described[name]
            assert isinstance(q, QuantizedTensor)
            if said and (said.element, said.block) != (q.scheme.element, q.scheme.block):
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

    def _get(self, name: str, read: Callable[[str], Tensor]) -> Tensor | QuantizedTensor:
        if name not in self._quantized:
            return read(name)
        layout, stem = self._quantized[name]

        def fetch(suffix: str) -> Tensor | None:
            return read(stem + suffix) if stem + suffix in self._shards.headers else None

        with blaming(name):
            return assemble(layout, fetch, self._choice(name).get("scheme"), self._dtype)

    def _exactly(self, name: str, scale: Tensor) -> Tensor:
        """The noted global scale, unless the tensors have changed since it was noted."""
        noted = self._exact.get(name)
        if not isinstance(noted, float):
            return scale
        exact = torch.tensor(noted, dtype=torch.float32, device="cpu")
        return exact if exact.reciprocal().reciprocal() == scale else scale

    def describe(self, name: str) -> Tensor | QuantizedTensor:
        """The tensor on the meta device: its shape, dtype, scheme and bytes, with nothing read."""
        return self._described[name]

    def __getitem__(self, name: str) -> Tensor | QuantizedTensor:
        if name not in self._names:
            raise KeyError(name)
        found = self._get(name, self._shards.read)
        if isinstance(found, QuantizedTensor) and found.global_scale is not None:
            return found._with(global_scale=self._exactly(name, found.global_scale))
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *error: object) -> None:
        self._shards.close()

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._path)!r}, {len(self)} tensors)"


def open(path: PathLike) -> Checkpoint:
    """Reads the headers of a safetensors file or folder. A tensor is read when it is asked for."""
    return Checkpoint(path)
