"""open: a checkpoint as a lazy mapping.

Our notes are dtype_bridge.json. A layout is one publisher's way to store a quantized weight as
several tensors. A rotated weight is stored after a Hadamard transform along its inputs.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import Shards, check_link
from dtype_bridge.dtypes.errors import CheckpointError, errors_about
from dtype_bridge.dtypes.registry import named
from dtype_bridge.layouts import comfyui, conv1d, convolutions
from dtype_bridge.layouts.config import SIDECAR, HfQuantization, LayerConfig, find_block
from dtype_bridge.layouts.publishers import PUBLISHERS, read_quantization
from dtype_bridge.layouts.stored import Value
from dtype_bridge.layouts.unclaimed import check_accounted_for
from dtype_bridge.layouts.weight_layout import Weight
from dtype_bridge.plumbing.json_files import PathLike, as_path, read_json
from dtype_bridge.plumbing.module_names import in_unicode_nfc
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.hadamard import hadamard
from dtype_bridge.tensors.storage import TORCH_DTYPES, WIDE_FLOATS

# Ours, beside what the layout defines: the format's version, the global scales that do not survive
# being stored as their reciprocals, and each layer's `compute`. Version 2 added the last of those,
# and names a transformers model's tensors as transformers does on disk. Version 3 added the
# descriptions of convolutions, and version 4 the list of Conv1D weights.
NOTES, VERSION = "dtype_bridge.json", 4
_MAX_SHAPE_BYTES = 512  # 64 sizes in int64.
# Matches "mlp.up_proj.hadamard128_input.weight", whose layer is "mlp.up_proj".
_HADAMARD_MATRIX = re.compile(r"(?P<layer>.+)\.\w+_input\.weight")


def high_precision_dtype(name: object) -> torch.dtype | None:
    """Returns the dtype of this name, or None unless it is a float of 16 bits or more."""
    record = named(str(name))
    dtype = TORCH_DTYPES.get(record.name) if record else None
    return dtype if dtype in WIDE_FLOATS else None


def _read_notes(file: Path) -> dict[str, Any]:
    """Returns our notes, or {} if there are none. Raises if their version is unknown."""
    if not file.exists():
        return {}
    notes = read_json(file)
    version = notes.get("version")
    if version not in (1, 2, 3, VERSION):
        raise CheckpointError(f"{NOTES} has version {version!r}. Upgrade dtype_bridge.")
    return notes


class Checkpoint(Mapping[str, Value]):
    """Made by `open`. A quantized weight goes by the name that it has in the model."""

    def __init__(self, path: PathLike, undoes_rotations: bool = False) -> None:
        """Reads the headers and the config. Raises if a quantized weight cannot be read.

        With `undoes_rotations`, a quantized weight that is stored rotated is read dequantized and
        rotated back. Otherwise it is read as it is stored.
        """
        self._undoes_rotations = undoes_rotations
        self._path = as_path(path)
        self._shards = Shards(self._path)
        self._folder = self._path if self._path.is_dir() else self._path.parent
        with errors_about(self._folder):
            self._read_config()
        # By a weight's name in the model: the stored tensors that make it, and how to read them.
        self._quantized = self._find_quantized()
        hadamard_names = list(self._hadamard_matrix_names())
        # Each "<layer>.<transform>.weight" marks "<layer>.weight" as rotated.
        self._rotated_layers = {f"{name.rsplit('.', 2)[0]}.weight" for name in hadamard_names}
        # The tensors that are read just as they are stored.
        plain = self._plain_names(hadamard_names)
        names = sorted([*plain, *self._quantized])
        # Every tensor on the meta device. Building them also checks each weight's shapes.
        self._described = {name: self._get(name, self._meta_or_shape_tensor) for name in names}
        self._warn_if_config_disagrees()
        self._warn_of_dequantized()
        # A writer may have swapped the checkpoint between our reading of headers and config.
        for file in self._shards.files:
            self._shards.check_unchanged(file)

    def _plain_names(self, hadamard_names: list[str]) -> list[str]:
        """Returns the stored names, less quantized weights' parts, Hadamard matrices and markers.

        Raises if one of them looks like part of a quantized weight that no layout could read.
        """
        # `weight.tensors` names the stored codes, scales and so on of one quantized weight.
        claimed = {name for weight in self._quantized.values() for name in weight.tensors}
        claimed.update(hadamard_names)
        unclaimed = [name for name in self._shards.headers if name not in claimed]
        # A marker is a tensor by which ComfyUI flags a quantized layer or file, and is no weight.
        plain = [name for name in unclaimed if name.rpartition(".")[2] not in comfyui.MARKERS]
        has_markers = len(plain) < len(unclaimed)
        is_quantized = bool(self._quantization or self._quantized or has_markers)
        check_accounted_for(plain, self._shards.headers, self._quantized, is_quantized)
        return plain

    def _find_quantized(self) -> dict[str, Weight]:
        """Returns the quantized weights by name. The first layout to find one reads it."""
        found = {each.name: each for each in convolutions.weights(self._shards, self._notes)}
        for publisher in PUBLISHERS:
            for weight in publisher.weights(self._shards, self._quantization):
                found.setdefault(weight.name, weight)
        conv1d_weights = conv1d.as_held(found, self._notes)  # The same, but read as [K, N].
        return found | conv1d_weights

    def _read_config(self) -> None:
        """Reads config.json and our notes, and from them the dtype of the quantized weights.

        Either file may be absent. Raises if one is a broken link, or if our notes have an unknown
        version. If neither states a dtype, it is bfloat16.
        """
        config_file = self._folder / "config.json"
        notes_file = self._folder / NOTES
        # The sidecar is ModelOpt's hf_quant_config.json, which `find_block` falls back on.
        for file in config_file, notes_file, self._folder / SIDECAR:
            check_link(file)
        self.config: dict[str, Any] = read_json(config_file) if config_file.exists() else {}
        # The quantization_config as JSON, or None, and then the same parsed.
        self._quantization_config = find_block(self._folder)
        self._quantization: HfQuantization | None = None
        if self._quantization_config is not None:
            self._quantization = read_quantization(
                {"quantization_config": self._quantization_config}
            )
        self._notes = _read_notes(notes_file)
        config_dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        stated = config_dtype or self._notes.get("dtype")  # A plain torch model has no config.
        self._dtype = high_precision_dtype(stated) or torch.bfloat16

    def _note_for(self, section: str, name: str) -> object:
        """Returns the entry for a tensor's `name` in a section of dtype_bridge.json, or None."""
        by_name = self._notes.get(section)
        return by_name.get(name) if isinstance(by_name, dict) else None

    def _layer_config(self, name: str, spellings: Sequence[str] = ()) -> LayerConfig:
        """Returns what the config, or for a convolution our notes, say of a weight's layer.

        `spellings` are other names that the config may give the layer.
        """
        if (convolution := self._note_for(convolutions.SECTION, name)) is not None:
            return convolutions.choice_of(convolution)
        names = [in_unicode_nfc(name.rpartition(".")[0]), *spellings]
        return self._quantization.choose(names, ["Linear"]) if self._quantization else LayerConfig()

    def _hadamard_matrix_names(self) -> Iterator[str]:
        """Yields the names of the Hadamard matrices that are stored beside rotated weights.

        They are never read, as the size in the config determines the matrix.
        """
        for name in self._shards.headers:
            match = _HADAMARD_MATRIX.fullmatch(name)
            if match is None:
                continue
            hadamard_size = self._layer_config(f"{match['layer']}.weight").rotate
            if hadamard_size:
                yield name

    def _rotation_to_undo(self, name: str) -> int | None:
        """Returns the size of a weight's Hadamard transform, if that is undone on reading."""
        return self._layer_config(name).rotate if self._undoes_rotations else None

    def _warn_if_config_disagrees(self) -> None:
        """Warns of the first quantized matrix whose element or block is not the config's.

        The element is the format of one code, and the block is the shape that shares a scale.
        """
        for name in self._quantized:
            declared = self._layer_config(name).scheme
            q = self._described[name]  # On the meta device, with the scheme that its tensors show.
            if not declared:  # The config gives its layer no scheme.
                continue
            if not isinstance(q, QuantizedTensor) or q.ndim != 2:  # It is no quantized matrix.
                continue
            if declared.element != q.scheme.element or declared.block != q.scheme.block:
                warnings.warn(
                    f"The config says that {name} is {declared}, but its tensors are {q.scheme}. "
                    "The tensors decide.",
                    stacklevel=4,
                )
                return

    def _warn_of_dequantized(self) -> None:
        """Gives one warning for the weights that are read dequantized.

        First it records that reason in `_quantized` for each weight whose rotation is undone.
        """
        for name in filter(self._rotation_to_undo, list(self._quantized)):
            reason = "it is stored rotated, and only a loaded model rotates its inputs to match"
            self._quantized[name] = self._quantized[name]._replace(why_dequantized=reason)
        weights = [weight for weight in self._quantized.values() if weight.why_dequantized]
        if weights:
            warnings.warn(
                f"{len(weights)} weights are read dequantized, such as {weights[0].name}: "
                f"{weights[0].why_dequantized}.",
                stacklevel=4,
            )

    def _meta_or_shape_tensor(self, name: str) -> Tensor:
        """Returns a stored tensor on the meta device. Only a "weight_shape" is really read.

        Its values are the shape of a packed weight, which is needed to describe that weight.
        """
        is_shape = name.endswith("weight_shape")
        if is_shape and self._shards.headers[name].nbytes > _MAX_SHAPE_BYTES:
            raise CheckpointError(f"{name} is too long to be a shape.")
        return self._shards.read(name) if is_shape else self._shards.placeholder(name)

    def _get(self, name: str, read: Callable[[str], Tensor]) -> Value:
        """Returns a tensor or a quantized weight. `read` returns a stored tensor by its name."""
        if (weight := self._quantized.get(name)) is None:
            return self._get_plain(name, read)
        return self._get_quantized(name, weight, read)

    def _get_plain(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """Returns an unquantized tensor. A weight that is stored rotated is rotated back."""
        is_matrix = len(self._shards.headers[name].shape) == 2 and name.endswith(".weight")
        is_rotated = is_matrix and name in self._rotated_layers
        hadamard_size = self._layer_config(name).rotate if is_rotated else None
        # The Hadamard transform is its own inverse.
        return hadamard(read(name), hadamard_size) if hadamard_size else read(name)

    def _get_quantized(self, name: str, weight: Weight, read: Callable[[str], Tensor]) -> Value:
        """Returns a quantized weight, with the checkpoint's dtype.

        It comes dequantized if no scheme can hold it, or if its rotation is to be undone.

        `weight` names the stored tensors, such as codes and scales, and has the layout's function
        that joins them. `read` returns a stored tensor by its name, with values or on the meta
        device.
        """
        with errors_about(name):
            # None stands for an optional tensor that is absent, such as a zero point.
            tensors = [None if stored is None else read(stored) for stored in weight.tensors]
            declared = self._layer_config(name).scheme
            value = weight.read(declared, *tensors)
            if hadamard_size := self._rotation_to_undo(name):
                rotated = value if isinstance(value, Tensor) else value.dequantize(torch.float32)
                value = hadamard(rotated, hadamard_size)  # The transform is its own inverse.
        if isinstance(value, Tensor):
            return value.to(self._dtype)
        return value._with(dtype=self._dtype)  # Only the dtype that it dequantizes to changes.

    def _exact_global_scale(self, name: str, scale: Tensor) -> Tensor:
        """Returns a weight's exact global scale from our notes, or else `scale`, as it was read.

        compressed-tensors stores 1 / scale, and inverting that can change the last bit. The notes'
        value is used only if it reads back as `scale`, as another tool may have changed the files.
        """
        noted = self._note_for("global_scales", name)
        if not isinstance(noted, float):  # The notes have no value for this weight.
            return scale
        if scale.dim() > 0:  # One noted number cannot stand for several scales.
            return scale
        exact = torch.tensor(noted, dtype=torch.float32, device="cpu")
        as_read_back = exact.reciprocal().reciprocal()
        return exact if as_read_back == scale else scale

    def describe(self, name: str) -> Value:
        """Returns the tensor on the meta device, with its shape, dtype, scheme and bytes."""
        return self._described[name]

    def __getitem__(self, name: str) -> Value:
        if name not in self._described:
            raise KeyError(name)
        value = self._get(name, self._shards.read)
        if isinstance(value, QuantizedTensor) and value.global_scale is not None:
            return value._with(global_scale=self._exact_global_scale(name, value.global_scale))
        return value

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
    return Checkpoint(path, undoes_rotations=True)


def own_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Returns the config's dtype, or else that of the first high-precision tensor, not a scalar.

    If there is neither, it is the dtype in dtype_bridge.json, or else bfloat16.
    """
    if checkpoint.config.keys() & {"dtype", "torch_dtype"}:
        return checkpoint._dtype
    for name in checkpoint:
        like = checkpoint.describe(name)
        if name not in checkpoint._quantized and like.dtype in WIDE_FLOATS and like.ndim > 0:
            return like.dtype
    return checkpoint._dtype
