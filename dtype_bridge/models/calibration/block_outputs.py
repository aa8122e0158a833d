"""What a block gave for each sample, kept on the CPU for as long as a later stage needs it."""

import math
from collections import defaultdict
from collections.abc import Container, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import tree_flatten
from dtype_bridge.models.static.functions import Args, Kwargs

LeafKey = tuple[str, int]  # A block's name, and a tensor's index in its flattened result.


class BlockResult(NamedTuple):
    output: Any
    added: dict[int | str, dict[Any, Any]]  # What it put in each dict among its arguments.


def _dict_arguments(args: Args, kwargs: Kwargs) -> dict[int | str, Any]:
    """Returns the arguments that are dicts, by their position or keyword."""
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {key: value for key, value in arguments if isinstance(value, MutableMapping)}


def result_of(block: nn.Module, args: Args, kwargs: Kwargs) -> BlockResult:
    """Runs a block, and returns its output and what it put in the dicts among its arguments.

    A block may hand tensors on through a dict, as Gemma 4's do with their keys.
    """
    dicts = _dict_arguments(args, kwargs)
    before = {key: dict(given) for key, given in dicts.items()}
    # The class's forward, since the instance's may have been replaced.
    output = type(block).forward(block, *args, **kwargs)
    added = {}  # For each dict, the items that the block added or replaced.
    for key, after in dicts.items():
        old = before[key]
        added[key] = {name: value for name, value in after.items() if old.get(name) is not value}
    return BlockResult(output, added)


def replay_result(result: BlockResult, args: Args, kwargs: Kwargs) -> Any:
    """Adds the block's entries to the dicts among these arguments, and returns its output."""
    for key, given in _dict_arguments(args, kwargs).items():
        given.update(result.added[key])
    return result.output


@dataclass
class _Storage:
    """Values that several samples may share. A larger tensor can replace them for all."""

    values: Tensor


class _Kept:
    """One tensor of one sample. Once it is dropped, only its shape and dtype are known."""

    def __init__(self, like: Tensor, storage: _Storage | None) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.storage = storage


def _corner(whole: Tensor, shape: torch.Size) -> Tensor:
    """Returns the part of this shape that starts at index 0 of every axis."""
    return whole[tuple(map(slice, shape))]


def _is_corner_of(part: Tensor, whole: Tensor) -> bool:
    """Returns whether `part` equals a leading slice of `whole`, such as whole[:10, :10]."""
    if (part.dim(), part.dtype) != (whole.dim(), whole.dtype):
        return False
    return torch.equal(part, _corner(whole, part.shape))


class BlockOutputs:
    """Holds each block's result for each sample on the CPU, so that it need not be run again.

    If one sample's tensor equals the previous sample's, or a leading slice of it such as
    [:, :, :10, :10], the two share their memory. T5's position bias is like that, and is several
    times as large as its hidden states.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each result is held flattened: its leaves, with a _Kept for each tensor, and its
        # structure.
        self._results: dict[tuple[str, int], tuple[list[Any], Any]] = {}  # By block and sample.
        # For each sample, the tensors of `_results` that still have their values.
        self._kept: dict[int, dict[LeafKey, _Kept]] = defaultdict(dict)
        self._latest: dict[LeafKey, _Storage] = {}  # The storage that each output last went to.

    def has(self, block: str, sample: int) -> bool:
        return (block, sample) in self._results

    def _storage_for(self, key: LeafKey, tensor: Tensor) -> _Storage:
        """Returns a storage with the tensor in its corner: the previous sample's, if possible.

        A corner is a leading slice, such as [:10, :10]. If the previous sample's values are a
        corner of this tensor instead, this tensor replaces them in the storage that both then
        share.
        """
        values = tensor.to("cpu", copy=True)
        latest = self._latest.get(key)
        if latest is not None and _is_corner_of(values, latest.values):
            return latest
        if latest is not None and _is_corner_of(latest.values, values):
            latest.values = values
            return latest
        self._latest[key] = _Storage(values)
        return self._latest[key]

    def _drop_unneeded(self, sample: int, needed: Container[LeafKey]) -> None:
        """Frees the sample's tensors that are not in `needed`."""
        kept = self._kept[sample]
        no_longer_needed = [key for key in kept if key not in needed]
        for key in no_longer_needed:
            dropped = kept.pop(key)
            dropped.storage = None  # An earlier result still holds it, for its shape and dtype.
            self._latest.pop(key, None)

    def keep(
        self, block: str, sample: int, result: BlockResult, needed: Container[LeafKey]
    ) -> None:
        """Stores a block's result for the sample, and frees the sample's tensors not in `needed`.

        That goes for the tensors of earlier blocks too. A freed one keeps its shape and dtype.
        """
        leaves, structure = tree_flatten(result)
        self._drop_unneeded(sample, needed)
        # Each tensor in the flattened result becomes a _Kept, which has values only if needed.
        for leaf_index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                continue
            key = block, leaf_index
            if key in needed:
                kept = _Kept(leaf, self._storage_for(key, leaf))
                self._kept[sample][key] = kept
            else:
                kept = _Kept(leaf, storage=None)
            leaves[leaf_index] = kept
        self._results[block, sample] = leaves, structure

    def replayed(self, block: str, sample: int, placeholders: dict[object, Tensor]) -> BlockResult:
        """Returns what the block gave for this sample.

        A tensor that was dropped is filled with NaN, so that any use of it shows. `placeholders`
        caches those NaN tensors, by shape and dtype, for one run of the model.
        """
        kept_leaves, structure = self._results[block, sample]
        leaves = [
            self._tensor_for(leaf, placeholders) if isinstance(leaf, _Kept) else leaf
            for leaf in kept_leaves
        ]
        return structure.unflatten(leaves)

    def _tensor_for(self, kept: _Kept, placeholders: dict[object, Tensor]) -> Tensor:
        """Returns a copy of a kept tensor on the device, or NaNs for one that was dropped.

        The NaNs are added to `placeholders`, so that tensors of one shape and dtype share them.
        """
        if kept.storage is not None:
            return _corner(kept.storage.values, kept.shape).to(self._device, copy=True)
        shape_and_dtype = kept.shape, kept.dtype
        if shape_and_dtype not in placeholders:
            placeholders[shape_and_dtype] = torch.full(
                kept.shape, math.nan, dtype=kept.dtype, device=self._device
            )
        return placeholders[shape_and_dtype]
