"""plan.check: how a card would run each layer."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.functional import graph, grouped_linear, linear
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.support import Support
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.plan_table import alike, lined_up
from dtype_bridge.models.progress import progress
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.schemes import Scheme

_LOOKUP = Support("native", None, "It looks rows up, and multiplies nothing.", "torch")
_NO_SIZE = Support("unknown", None, "A plan does not know its input's size. Use conv_graph.")


class Verdicts(dict[str, Support]):
    def __repr__(self) -> str:
        rows = [["layer", "status", "route", "launches", "staged bytes", "reason"]]
        for title, names in alike({name: repr(support) for name, support in self.items()}):
            s = self[names[0]]
            rows.append(
                [title, s.status, s.route or "", str(s.launches), f"{s.staged_bytes:,}", s.reason]
            )
        return lined_up(rows)


def graph_of(entry: LayerPlan, rows: int) -> Graph:
    """The product of a Linear, a Conv1D or a stack of experts."""
    empty = functools.partial(torch.empty, dtype=entry.compute or entry.dtype, device="meta")
    w, x = empty(entry.shape), empty(rows, entry.shape[entry.in_axis])
    if isinstance(scheme := entry.scheme, Scheme):
        w = quantize(w, scheme, entry.axis(scheme), batch_dims=entry.batch_dims)  # type: ignore[assignment]
    w = w if entry.in_axis in (-1, w.ndim - 1) else w.mT
    first = x if entry.activations is None else quantize(x, entry.activations)
    bias = empty(w.shape[:-1]) if entry.bias_values else None
    if entry.batch_dims:
        return graph(grouped_linear, first, w, empty(w.shape[0], dtype=torch.int32), bias)
    return graph(linear, first, w, bias)


def of_layers(layers: Mapping[str, LayerPlan], gpu: object, rows: int) -> Verdicts:
    if type(rows) is not int or rows < 1:
        raise ArgumentError(f"rows is a whole number from 1 up, not {rows!r}.")

    @functools.cache
    def verdict(entry: LayerPlan) -> Support:
        if "Embedding" in entry.type:
            return _LOOKUP
        is_product = len(entry.shape) == 2 + entry.batch_dims
        return graph_of(entry, rows).check(gpu) if is_product else _NO_SIZE

    chosen, found = {n: e for n, e in layers.items() if e.scheme is not None}, Verdicts()
    with progress("Checking", len(chosen)) as advance:
        for name, e in chosen.items():
            found[name] = verdict(replace(e, module="", group=None, sqnr=None, input_range=None))
            advance()
    return found
