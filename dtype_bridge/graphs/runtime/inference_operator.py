"""The one torch operator that stands for all of ours in a compiled graph that needs no gradient.

It has no autograd kernel, and takes all that is constant as one string. So calling it costs a third
of what `torch_operators.py` costs, and it reaches its kernel by one lookup.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.torch import constant_for_compiler
from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.ops.epilogue import quantized_for_next_product
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.ops.operator import AnyOperator, Call, Output
from dtype_bridge.graphs.ops.table import OPERATORS
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.flat_arguments import (
    FlatOperands,
    unflatten_operands,
    unflatten_options,
)
from dtype_bridge.graphs.runtime.leaf_calls import all_leaves, first_call, settings_key
from dtype_bridge.graphs.runtime.problem import checked_outputs
from dtype_bridge.tensors.kernels.backends import define


class Constants(NamedTuple):
    """The arguments of an operator's own torch operator, but for its tensors and sizes."""

    operator: AnyOperator
    facts: list[int]
    route: str | None
    strict: bool
    values: list[Any]  # Its options.


@constant_for_compiler
def as_text(
    name: str, facts: Sequence[int], route: str | None, strict: bool, values: Sequence[object]
) -> str:
    """Returns a call's constants as JSON, which `from_text` reads."""
    return json.dumps([name, facts, route, strict, values])


@functools.lru_cache(maxsize=4096)
def from_text(text: str) -> Constants:
    """Returns the constants that `as_text` wrote."""
    name, facts, route, strict, values = json.loads(text)
    return Constants(OPERATORS[name], facts, route, strict, values)


def blank_result(output: Output, device: torch.device) -> Operand:
    """Returns a result with the layout of a real one, whose values mean nothing."""
    y = output.empty(device)
    if output.scheme is None:
        return y
    return quantized_for_next_product(y, output.scheme)


def _call_of(tensors: list[Tensor], sizes: list[int], text: str) -> Call:
    """Rebuilds a Call, with its options and quantized operands, from the operator's arguments.

    `text` is the JSON of the call's constants, and `sizes` has the shapes of quantized operands.
    """
    operator, facts, route, strict, values = from_text(text)
    operands, _ = unflatten_operands(FlatOperands(tensors, facts, sizes))
    return Call(operator, unflatten_options(operator, values), operands, route, strict)


def _run(tensors: list[Tensor], sizes: list[int], text: str) -> list[Tensor]:
    """Runs a call, and returns its results as plain tensors: a quantized one as codes and scales.

    The first call of its kind is checked in full, and later ones reuse its cached function. The
    code is terse because every layer of a compiled model runs it.

    `text` is the JSON of the call's constants, and `sizes` has the shapes of quantized operands.
    """
    is_cuda = tensors[0].is_cuda
    # The signature is bytes that encode the tensors' devices, dtypes, shapes, strides and
    # alignments, or None if one has no memory. The empty tuple turns off the check of their
    # classes, since torch's dispatcher has handled any tensor subclass by now.
    signature = extension.signature(tensors, ())
    # On a GPU, the kernel also depends on torch's switches for TF32 and for determinism.
    settings = settings_key(from_text(text).operator, is_cuda) if is_cuda else None
    key = text, signature, *sizes, settings
    if (run := CACHE.calls[is_cuda].get(key)) is not None:
        return run(tensors)
    run, results = first_call(_call_of(tensors, sizes, text), tensors)
    if signature is not None:
        CACHE.calls[is_cuda].keep(key, run)
    return results


def _fake(tensors: list[Tensor], sizes: list[int], text: str) -> list[Tensor]:
    """Returns, for tracers, tensors with the shapes, strides and dtypes that `_run` would give."""
    operator, options, operands, *_ = _call_of(tensors, sizes, text)
    outputs = checked_outputs(operator, options, operands)
    return all_leaves([blank_result(output, operands[0].device) for output in outputs])


OPERATOR = define("infer(Tensor[] tensors, SymInt[] sizes, str call) -> Tensor[]", _run, _fake)
