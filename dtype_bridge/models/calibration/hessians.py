"""Sums X^T X over each weight's inputs, some layers at a time, and rounds the weight for it."""

import contextlib
import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import functional

from dtype_bridge._compat.torch import padding_of, version_of
from dtype_bridge.graphs.ops.experts import each_expert
from dtype_bridge.models.calibration.batches import Batches, evaluating, inputs_of, real_rows
from dtype_bridge.models.layer_kinds import CONV, CONV_TRANSPOSE, kind_of
from dtype_bridge.models.plans.entries import LayerPlan, shown
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.progress import progress
from dtype_bridge.models.runtime.installation import by_module
from dtype_bridge.models.runtime.weight_parts import PartMaker, Parts
from dtype_bridge.models.stored import StoredWeight, held

# The Hessians held at once take this much, or this share of the model's bytes if it is more.
_LEAST_ROOM, _SHARE = 256 << 20, 1 / 8


class _Sum(NamedTuple):
    gram: Tensor  # [experts or groups, inputs, inputs]
    rows: Tensor  # How many rows each of those has summed.


class _Enough(Exception):
    """Ends a forward pass once the layers of this round have had their inputs."""


def _shape(layer: Any, entry: LayerPlan) -> tuple[int, int]:
    """How many Hessians a weight has, and their size."""
    if kind_of(layer) is CONV:
        return layer.groups, math.prod(entry.shape[1:])
    return entry.shape[0] if entry.batch_dims else 1, entry.shape[entry.in_axis]


def _patches(layer: Any, x: Tensor) -> Iterator[Tensor]:
    """For each image, what a convolution multiplies its weight with: [groups, places, inputs]."""
    rank, mode = len(layer.stride), layer.padding_mode.replace("zeros", "constant")
    x = x if x.dim() == rank + 2 else x[None]
    for image in functional.pad(x, padding_of(layer), mode):
        geometry = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(geometry, 1):
            image = image.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        rows = image.movedim(0, rank).flatten(0, rank - 1)
        yield rows.reshape(len(rows), layer.groups, -1).transpose(0, 1)


def _summed(layer: Any, entry: LayerPlan, x: Tensor, offsets: Tensor | None, batch: Any) -> _Sum:
    count, size = _shape(layer, entry)
    kind, x = kind_of(layer), x.float()
    total = _Sum(*[torch.zeros(s, device=x.device) for s in ((count, size, size), (count,))])
    if offsets is not None:
        for expert, start, end in each_expert(offsets, len(x)):
            total.gram[expert].addmm_(x[start:end].mT, x[start:end])
            total.rows[expert] += end - start
        return total
    if kind is CONV_TRANSPOSE:  # Each input pixel is a row, and each tap of the kernel an output.
        x = x.movedim(-len(layer.stride) - 1, -1)
    for rows in _patches(layer, x) if kind is CONV else [real_rows(x, batch)[None]]:
        if rows.shape[-1] == size:  # A subclass with its own forward may take something else.
            total.gram.baddbmm_(rows.mT, rows)
            total.rows.add_(rows.shape[1])
    if kind is CONV_TRANSPOSE:
        group = torch.arange(size, device=x.device) // (size // layer.groups)
        total.gram.mul_(group[:, None] == group)
    return total


class _Round:
    """The sums for some weights. Those that are given one tensor in a row share a sum."""

    def __init__(self, layers: Mapping[str, LayerPlan]) -> None:
        self.layers = layers
        self.sums: dict[tuple[str, ...], _Sum] = {}
        self.batch: Any = None
        self._last: tuple[Any, ...] | None = None  # An input, its version, its sum and its readers.

    def add(self, name: str, layer: Any, x: Tensor, offsets: Tensor | None) -> None:
        entry = self.layers[name]
        version = version_of(x) if len(entry.shape) == 2 and not x.is_inference() else None
        if version is not None and self._last and self._last[0] is x and self._last[1] == version:
            self._last[3].append(name)
            return
        self.flush()
        with torch.autocast(x.device.type, enabled=False):
            self._last = x, version, _summed(layer, entry, x, offsets, self.batch), [name]

    def flush(self) -> None:
        if self._last is not None:
            _, _, new, readers = self._last
            if (old := self.sums.setdefault(tuple(readers), new)) is not new:
                old.gram.add_(new.gram)
                old.rows.add_(new.rows)
        self._last = None

    def of(self, names: list[str]) -> list[_Sum]:
        return [total for readers, total in self.sums.items() for name in readers if name in names]


def _hessian(sums: list[_Sum], layer: Any, entry: LayerPlan, batches: Batches) -> Tensor | None:
    weight, (count, size) = held(layer, entry.weight), _shape(layer, entry)
    device = (weight.quantized() if isinstance(weight, StoredWeight) else weight).device
    gram, rows = torch.zeros(count, size, size, device=device), torch.zeros(count, device=device)
    for total, index in ((gram, 0), (rows, 1)):
        for one in sums:
            total.add_(one[index].to(device))
        if batches.is_shared:
            distributed.all_reduce(total)
    if not rows.any():
        return None
    # From few rows, the correlations between inputs are mostly chance, so they are trusted less.
    gram.diagonal(0, 1, 2).mul_(1 + size / rows.clamp(min=1)[:, None])
    return gram if count > 1 or entry.batch_dims else gram[0]


def _rounds(
    survey: Survey, ties: dict[str, list[str]], layers: Mapping[str, LayerPlan]
) -> list[list[str]]:
    model_bytes = survey.other_bytes + sum(entry.held_bytes for entry in survey.layers.values())
    rounds: list[list[str]] = []
    room = 0.0
    for first in ties:
        count, size = _shape(survey.layer(first), layers[first])
        if room < (needed := 4 * count * size**2):
            rounds.append([])
            room = max(_LEAST_ROOM, _SHARE * model_bytes)
        rounds[-1].append(first)
        room -= needed
    return rounds


class _Collector:
    """Runs the batches once for each round. After the first, it knows where each run can stop."""

    def __init__(self, survey: Survey, layers: Mapping[str, LayerPlan], batches: Batches) -> None:
        self.survey, self.layers, self.batches = survey, layers, batches
        self.calls: list[Counter[str]] = []  # For each batch, how often each module is called.
        self.left: float = math.inf

    def _hook(self, module: str, wanted: _Round, layer: Any, args: Any, kwargs: Any) -> None:
        if self.left == math.inf:
            self.calls[-1][module] += 1
        names = {e.weight: n for n, e in wanted.layers.items() if e.module == module}
        if names:
            for weight, (x, offsets) in inputs_of(layer, args, kwargs, wanted.batch).items():
                if weight in names:
                    wanted.add(names[weight], layer, x, offsets)
            self.left -= 1
            if self.left <= 0:
                raise _Enough

    def collect(self, names: list[str], advance: Callable[[], None]) -> _Round:
        wanted = _Round({name: self.layers[name] for name in names})
        # Ranks that stopped at different places could wait for each other for ever.
        known, self.calls = [] if self.batches.is_shared else self.calls, []
        with contextlib.ExitStack() as hooks:
            for module in by_module(self.layers):
                hook = functools.partial(self._hook, module, wanted)
                layer = self.survey.modules[module]
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            for index, wanted.batch in enumerate(self.batches):
                self.calls.append(known[index] if index < len(known) else Counter())
                counts = [self.calls[-1][module] for module in by_module(wanted.layers)]
                self.left = sum(counts) if index < len(known) else math.inf
                with contextlib.suppress(_Enough):
                    self.batches.run(self.survey.model, wanted.batch)
                wanted.flush()
                advance()
        self.batches.require_some(len(self.calls))
        return wanted


def _ties_to_measure(survey: Survey, layers: Mapping[str, LayerPlan]) -> dict[str, list[str]]:
    """Each quantized weight with all the layers that hold it, if they all multiply it alike."""
    ties = {n: survey.tie(n) for n, e in layers.items() if e.is_quantized and e.tied_to is None}
    kinds = {first: {kind_of(survey.layer(name)) for name in tie} for first, tie in ties.items()}
    return {
        first: tie
        for first, tie in ties.items()
        if len(kinds[first]) == 1 and all(kind and kind.takes_inputs for kind in kinds[first])
    }


def each_hessian(
    survey: Survey,
    layers: Mapping[str, LayerPlan],
    batches: Batches,
    use: Callable[[str, Tensor | None], None],
) -> None:
    """Hands `use` each weight's name and Hessian, which is None if no batch reached the weight."""
    ties = _ties_to_measure(survey, layers)
    measured = {name: layers[name] for tie in ties.values() for name in tie}
    rounds, collector = _rounds(survey, ties, layers), _Collector(survey, measured, batches)
    unseen, runs = [], batches.steps(len(rounds))
    with evaluating(survey.model), progress("Rounding", runs and runs + len(ties)) as advance:
        for firsts in rounds:
            found = collector.collect([name for first in firsts for name in ties[first]], advance)
            for first in firsts:
                hessian = _hessian(
                    found.of(ties[first]), survey.layer(first), layers[first], batches
                )
                unseen += [first] * (hessian is None)
                use(first, hessian)
                advance()
            del found
    if unseen:
        more = f" and {len(unseen) - 1} more layers" * (len(unseen) > 1)
        message = f"No batch reached {shown(unseen[0])}{more}, so rounding there is to nearest."
        warnings.warn(message, stacklevel=4)


def parts_for_inputs(
    survey: Survey, layers: Mapping[str, LayerPlan], batches: Batches
) -> dict[str, Parts]:
    """The parts of every layer. The model is not changed, so each sees the wide model's inputs."""
    make = PartMaker(survey, layers, headroom=True)
    parts: dict[str, Parts] = {}
    each_hessian(survey, layers, batches, lambda name, h: parts.update({name: make(name, h)}))
    with evaluating(survey.model):
        return parts | {name: make(name) for name in layers if name not in parts}
