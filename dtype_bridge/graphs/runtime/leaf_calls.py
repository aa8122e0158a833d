"""Prepares a call to run on bare tensors, as converted layers and compiled graphs hold them.

Those tensors are the leaves: a plain operand itself, or a quantized one's codes, scales and zero
points. The first call is checked in full. A later one is looked up by its leaves' `signature`:
their devices, dtypes, shapes, strides and alignments, which is all that those checks depend on.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from dtype_bridge._compat.torch import is_any_autocast_enabled
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.graphs.ops.operator import AnyOperator, Call
from dtype_bridge.graphs.runtime import eager
from dtype_bridge.graphs.runtime.route import LeafRun, Run, RunWithShortcut
from dtype_bridge.graphs.runtime.selection import Policy
from dtype_bridge.tensors.leaves import from_leaves, leaves_of
from dtype_bridge.tensors.quantized import QuantizedTensor


def all_leaves(operands: Sequence[Operand | None]) -> list[Tensor]:
    """Returns the plain tensors of these operands or results, in order, and skips each None.

    A QuantizedTensor gives its codes, its scales and any zero points.
    """
    leaves = []
    for x in operands:
        if isinstance(x, QuantizedTensor):
            leaves += leaves_of(x)
        elif x is not None:
            leaves.append(x)
    return leaves


def settings_key(operator: AnyOperator, is_cuda: bool) -> Hashable:
    """Returns torch's (tf32, deterministic) settings for a cache key, or None off CUDA."""
    return gpus.current_settings(operator.tf32_switch) if is_cuda else None


def _without_autocast(run: Run, operands: Operands) -> list[Operand]:
    """Runs a call with autocast off, which would lower the precision of torch's accumulators."""
    if not is_any_autocast_enabled():
        return run(operands, None)
    with torch.autocast(operands[0].device.type, enabled=False):
        return run(operands, None)


def _views_to_restore(
    operands: Operands, leaves: list[Tensor]
) -> list[tuple[int, torch.Size, tuple[int, ...]]]:
    """Returns (index, shape, strides) for each leaf that its operand views in another layout.

    A layer may store a leaf transposed or flattened. The shape and strides are the operand's.
    """
    views = []
    for place, (leaf, view) in enumerate(zip(leaves, all_leaves(operands), strict=True)):
        if leaf.shape != view.shape or leaf.stride() != view.stride():
            views.append((place, view.shape, view.stride()))
    return views


def _as_leaf_run(run: Run, operands: Operands, leaves: list[Tensor]) -> LeafRun:
    """Wraps `run` in a function that takes and returns leaves, in place of operands.

    Leaves are plain tensors: a quantized operand's codes and scales, or a plain operand itself.
    `operands` are those of the first call, and are views of `leaves`. The function rebuilds such
    operands from the list that it is given, and may replace entries of that list to do so.
    """
    # A spec is all of a QuantizedTensor but its leaves: its scheme, shape, axis and so on.
    specs = [x._spec if isinstance(x, QuantizedTensor) else None for x in operands]
    are_present = [x is not None for x in operands]
    views_to_restore = _views_to_restore(operands, leaves)

    def run_on_leaves(leaves: list[Tensor]) -> list[Tensor]:
        for place, shape, strides in views_to_restore:
            leaves[place] = leaves[place].as_strided(shape, strides)
        remaining = iter(leaves)
        rebuilt_operands: list[Operand | None] = []
        for spec, is_present in zip(specs, are_present, strict=True):
            if spec is not None:  # Quantized.
                rebuilt_operands.append(from_leaves(spec, remaining))
            elif is_present:  # Plain.
                rebuilt_operands.append(next(remaining))
            else:
                rebuilt_operands.append(None)
        results = _without_autocast(run, tuple(rebuilt_operands))  # type: ignore[arg-type]
        return all_leaves(results)

    return run_on_leaves


def first_call(call: Call, leaves: list[Tensor]) -> tuple[LeafRun, list[Tensor]]:
    """Checks and runs a call whose operands are views of these leaves.

    Returns a function that repeats the call on other leaves of the same signature, and this call's
    results as leaves.
    """
    operator, options, operands, route, strict, _ = call
    # Autocast would lower the precision of torch's accumulators.
    with torch.autocast(operands[0].device.type, enabled=False):
        # This finds the kernel. `run` repeats the call on operands, and None is for `out`.
        run, results = eager.first_run(operator, options, operands, Policy(route, strict), None)
    by_rebuilding_operands = _as_leaf_run(run, operands, leaves)
    if not isinstance(run, RunWithShortcut):
        return by_rebuilding_operands, all_leaves(results)
    shortcut = run.on_leaves  # This kernel takes leaves, so no operands need to be rebuilt.

    def by_shortcut(leaves: list[Tensor]) -> list[Tensor]:
        # The shortcut declines a call by returning None.
        return shortcut(leaves) or by_rebuilding_operands(leaves)

    return by_shortcut, all_leaves(results)
