"""convert: from one checkpoint to another, with no model code."""

import functools
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge.checkpoints.destination import is_ours_to_replace
from dtype_bridge.checkpoints.layouts.compressed_tensors import (
    INPUT_SUFFIXES,
    Group,
    quantization_config,
)
from dtype_bridge.checkpoints.reader import Checkpoint, blaming
from dtype_bridge.checkpoints.shards import CheckpointError
from dtype_bridge.checkpoints.writer import SHARD_BYTES, Item, write, write_json
from dtype_bridge.models.files import PathLike, as_path
from dtype_bridge.models.plans import plan as planning
from dtype_bridge.models.plans.entries import LayerPlan, Range, as_target
from dtype_bridge.models.plans.hf_config import without_block
from dtype_bridge.models.runtime import installation as installing
from dtype_bridge.models.stored import StoredWeight
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import WIDE_FLOATS

# With no model to ask, a matrix called "weight" is a Linear's, unless its module is named like
# an embedding, an output head or the router of a mixture of experts.
_NOT_LINEAR = re.compile(
    r"(?:^|\.)(?:\w*embed\w*|\w*_emb|emb|wte|wpe|shared|\w*_bias|lm_head|head|gate|router(\.\w+)?)$"
)
_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt"
_OTHER_WEIGHTS = (
    ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot",
    ".tflite", ".mlmodel",
)  # fmt: skip
_COMPANIONS = re.compile(r"token|vocab|merges|template|spiece|_config\.json")


def _outline(source: Checkpoint) -> nn.Module:
    """A meta model with the checkpoint's matrices, for `models.plan` to decide on."""
    root, is_quantized = nn.Module(), bool(source._quantized)
    vocabulary = source.config.get("vocab_size")
    for name in source:
        found, (path, _, leaf) = source.describe(name), name.rpartition(".")
        if leaf == "weight" and found.ndim == 2 and found.dtype in WIDE_FLOATS:
            layer: nn.Module = nn.Module()
            table = _NOT_LINEAR.search(path) or (
                found.shape[0] == vocabulary and path.count(".") < 2
            )
            usual = name in source._quantized if is_quantized else not table
            layer.__class__ = nn.Linear if usual else nn.Embedding
            layer.weight = nn.Parameter(torch.empty(found.shape, dtype=found.dtype, device="meta"))
        else:
            layer = nn.Module()
        parent = root
        for part in path.split(".")[:-1]:
            parent = parent._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
        if old := parent._modules.get(last := path.rpartition(".")[2]):
            layer._modules = old._modules
        if not old or layer._parameters:
            parent._modules[last] = layer
    return root


def _values(source: Checkpoint, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
    found = source[name]
    return found.dequantize(dtype) if isinstance(found, QuantizedTensor) else found


class _Converter:
    def __init__(self, source: Checkpoint, plan: planning.Plan) -> None:
        self.source, self.plan = source, plan
        self.members: dict[str, list[str]] = {}
        for name, entry in plan.layers.items():
            if entry.group is not None:
                self.members.setdefault(entry.group, []).append(name)
        self.shared = functools.cache(self._shared)

    def _shared(self, group: str | None) -> Range | None:
        if group is None:
            return None
        spans = [
            installing.extremes(_values(self.source, f"{name}.weight"), self.plan.layers[name])
            for name in self.members[group]
        ]
        return min(low for low, _ in spans), max(high for _, high in spans)

    def _quantized(self, name: str, entry: LayerPlan) -> QuantizedTensor:
        with blaming(name):
            values = _values(self.source, name)
            installing.extremes(values, entry)
            part = installing.weight_part(values, entry, entry.dtype, self.shared(entry.group))
        assert isinstance(part, StoredWeight)
        return part.quantized()

    def _cast(self, name: str, dtype: torch.dtype) -> Tensor:
        values = _values(self.source, name, torch.float32 if dtype == torch.float16 else dtype)
        result = cast(values, dtype)
        if dtype == torch.float16 and (result.isinf() & values.isfinite()).any():
            raise CheckpointError(f"{name} overflows float16. Use bfloat16.")
        return result

    def item(self, name: str) -> Item:
        found, (path, _, leaf) = self.source.describe(name), name.rpartition(".")
        entry = self.plan.layers.get(path) if leaf == "weight" else None
        target, coded = entry and entry.scheme, isinstance(found, QuantizedTensor)
        if entry and entry.is_quantized:
            group = Group(entry.scheme, entry.activations)  # type: ignore[arg-type]
            self._check(name, group, found.shape)
            return Item(name, entry.nbytes, functools.partial(self._quantized, name, entry), group)
        skipped = any(f"{name}.".startswith(f"{module}.") for module in self.plan.skipped)
        if target is None and not skipped and (coded or found.dtype in WIDE_FLOATS):
            of_matrix = found.ndim > 1 or (leaf == "bias" and path in self.plan.layers)
            target = self.plan.scheme if of_matrix else None
        if isinstance(target, torch.dtype):
            size = found.shape.numel() * target.itemsize
            return Item(name, size, functools.partial(self._cast, name, target))
        kept = Group(found.scheme) if isinstance(found, QuantizedTensor) else None
        if kept is not None:
            self._check(name, kept, found.shape)
        return Item(name, found.nbytes, functools.partial(self.source.__getitem__, name), kept)

    def _check(self, name: str, group: Group, shape: Sequence[int]) -> None:
        try:
            if self.source.config.get("model_type") in _CONV1D_MODELS:
                raise CheckpointError("compressed-tensors holds Linear layers, not a Conv1D.")
            group.check(tuple(shape))
        except CheckpointError as error:
            raise CheckpointError(
                f"{name}: {error} Skip it, give it a plain dtype, or use models.convert and "
                "store the state_dict and the plan."
            ) from error


def _is_carried(source: Checkpoint, path: Path) -> bool:
    """All but hidden files and other copies of the weights. Beside a lone file, only a few."""
    *folders, name = parts = path.relative_to(source._folder).parts
    if not path.is_file() or any(part.startswith(".") for part in parts):
        return False
    if is_ours_to_replace(path):  # A subfolder may hold another part of the model.
        read = any(header.file == path for header in source._shards.headers.values())
        return bool(folders) and folders[0] != "original" and not read
    wanted = source._path.is_dir() or bool(_COMPANIONS.search(name))
    return wanted and not name.removesuffix(".index.json").endswith(_OTHER_WEIGHTS)


def _add_files(source: Checkpoint, items: list[Item], plan: planning.Plan, draft: Path) -> None:
    folder = source._folder
    for path in sorted(folder.rglob("*") if source._path.is_dir() else folder.iterdir()):
        if _is_carried(source, path):
            (copy := draft / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    config = without_block(source.config)
    if isinstance(plan.scheme, torch.dtype):
        keys = config.keys() & {"dtype", "torch_dtype"} or {"dtype"}
        config |= dict.fromkeys(keys, str(plan.scheme).removeprefix("torch."))
    if groups := {item.name.removesuffix(".weight"): item.group for item in items if item.group}:
        config["quantization_config"] = quantization_config(
            groups, ["lm_head", *plan.layers], False
        )
    write_json(draft / "config.json", config)


def _caveats(source: Checkpoint, items: list[Item]) -> Iterator[str]:
    if len(items) < len(source):
        yield "The source's static scales for inputs and the KV cache are not carried over."
    experts = [item for item in items if ".experts." in item.name]
    if stacked := [item.name for item in experts if source.describe(item.name).ndim == 3]:
        yield f"Stacked experts, such as {stacked[0]}, stay unconverted."
    if any(item.group and item.group.weights.name in ("nvfp4", "mxfp8") for item in experts):
        yield (
            "transformers 5.27 loads nvfp4 experts wrongly, and mxfp8 ones not at all. "
            "For transformers, skip the experts or use mxfp4, fp8 or int8."
        )


def convert(
    source: PathLike,
    destination: PathLike,
    scheme: object,
    skip: Iterable[str] | str | None = (),
    scale_rule: str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    activations: object = None,
    groups: Iterable[Sequence[str]] = (),
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    across_ranks: bool = True,
) -> None:
    """Rewrites a checkpoint in a scheme or a plain dtype, holding one output shard at a time.

    The options are those of `models.plan`. Under torchrun or torch.distributed, every rank calls
    it and they share out the shards.
    """
    checkpoint, folder = Checkpoint(source), as_path(destination)
    here, there = checkpoint._path.resolve(), folder.resolve()
    if here.is_relative_to(there) or there.is_relative_to(here):
        raise CheckpointError(f"{folder} overlaps the source, which is never changed.")
    plan = planning.plan(
        _outline(checkpoint), as_target(scheme), skip, overrides, activations, None, scale_rule,
        groups=groups,
    )  # fmt: skip
    converter = _Converter(checkpoint, plan)
    # The old config goes, and the static scales that only it explains go with it.
    stale = (*INPUT_SUFFIXES, ".k_scale", ".v_scale") if checkpoint._quantized else ()
    items = [converter.item(name) for name in checkpoint if not name.endswith(stale)]
    if isinstance(plan.scheme, torch.dtype) and activations is not None:
        raise CheckpointError("compressed-tensors has no quantized inputs on a plain weight.")
    if not isinstance(plan.scheme, torch.dtype):
        if not any(item.group for item in items):
            raise CheckpointError(f"{checkpoint._path} has no Linear weight left to convert.")
        for caveat in _caveats(checkpoint, items):
            warnings.warn(caveat, stacklevel=2)
    files = functools.partial(_add_files, checkpoint, items, plan)
    write(folder, items, files, overwrite, shard_bytes, across_ranks)
