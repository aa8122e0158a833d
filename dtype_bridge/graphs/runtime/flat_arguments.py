"""Operands and options as torch's operators take them: lists of tensors, and plain values.

Exported programs hold this form, so it only ever grows. A quantized operand goes in as its leaves,
which are its codes, scales and zero points, and as its spec, which is its scheme, axis, dtype and
so on. For (x, None), with a plain x, the tensors are [x] and the facts are [PLAIN, ABSENT].
"""

import functools
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.graphs.ops.operator import AnyOperator
from dtype_bridge.tensors.base import Links
from dtype_bridge.tensors.leaves import from_leaves, leaves_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import (
    scheme_from_numbers,
    scheme_to_numbers,
    spec_from_numbers,
    spec_to_numbers,
)

ABSENT, PLAIN, QUANTIZED = range(3)
# An option's annotation -> its type in an operator's schema.
SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    bool | None: "bool?",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    str | None: "str?",
    tuple[int, ...]: "int[]?",
    Scheme | None: "int[]?",
}


class FlatOperands(NamedTuple):
    """A call's operands, as the first three arguments of its torch operator."""

    tensors: Sequence[Tensor]
    facts: list[int]  # For each operand its kind, and for a quantized one its spec.
    sizes: list[int]  # A zero, and then the shapes of the quantized ones, which may be symbolic.


def flatten_operands(operands: Operands) -> FlatOperands:
    """Returns the operands' tensors, and the numbers from which they can be put together again.

    A quantized operand's tensors are its leaves and then any proxy. Its facts are QUANTIZED, its
    spec as integers, and 1 if it has a proxy or else 0.
    """
    tensors: list[Tensor] = []
    facts: list[int] = []
    sizes = [0]  # A placeholder, since autograd would mistake an empty list for a list of tensors.
    for x in operands:
        if x is None:
            facts.append(ABSENT)
        elif isinstance(x, QuantizedTensor):
            proxy = x._proxy  # A blank float tensor that takes its gradient, or None.
            tensors += leaves_of(x)
            if proxy is not None:
                tensors.append(proxy)
            facts += [QUANTIZED, *spec_to_numbers(x._spec), int(proxy is not None)]
            sizes += x.shape
        else:
            tensors.append(x)
            facts.append(PLAIN)
    return FlatOperands(tensors, facts, sizes)


def unflatten_operands(
    flat: FlatOperands, with_proxies: bool = False
) -> tuple[Operands, list[int | None]]:
    """Returns the operands, and for each the place of the tensor that takes its gradient.

    Each place is an index into `flat.tensors`, or None. A plain operand takes its own gradient. A
    quantized one may be followed by a proxy, a blank float tensor that takes the gradient for it.
    With `with_proxies`, it is linked to that proxy again, so that autograd sees its use.
    """
    operands: list[Operand | None] = []
    gradient_places: list[int | None] = []
    unread_facts = iter(flat.facts)
    unread_sizes = iter(flat.sizes[1:])  # The first is a placeholder.
    next_tensor = 0  # The place of the first tensor that no operand has taken.
    for kind in unread_facts:  # A quantized operand takes further facts from the same iterator.
        operand: Operand | None = None  # Both stay None for an absent operand.
        gradient_place = None
        if kind == PLAIN:
            operand = flat.tensors[next_tensor]
            gradient_place = next_tensor
            next_tensor += 1
        elif kind == QUANTIZED:
            spec = spec_from_numbers(unread_facts, unread_sizes)
            # This takes only as many tensors as the spec has leaves.
            operand = from_leaves(spec, iter(flat.tensors[next_tensor:]))
            next_tensor += len(leaves_of(operand))
            has_proxy = next(unread_facts)
            if has_proxy:  # It follows the leaves.
                gradient_place = next_tensor
                next_tensor += 1
                if with_proxies:
                    operand = operand._with(_links=Links(flat.tensors[gradient_place]))
        operands.append(operand)
        gradient_places.append(gradient_place)
    return typing.cast(Operands, tuple(operands)), gradient_places


def completed(operator: AnyOperator, operands: Operands) -> Operands:
    """Appends None for each operand that the operator has gained since a program was exported."""
    missing = len(operator.operand_names) - len(operands)
    return typing.cast(Operands, (*operands, *[None] * missing))


def unflatten_options(operator: AnyOperator, values: Sequence[object]) -> Any:
    """Returns the operator's options as its NamedTuple, from a flat value for each in order.

    There may be fewer values than options. The remaining options then have their defaults.
    """
    annotations = option_types(operator).values()
    return operator.options_type(*map(_unflatten_option, annotations, values))


@functools.cache
def option_types(operator: AnyOperator) -> dict[str, Any]:
    """Returns the annotation of each of the operator's options, in order."""
    return typing.get_type_hints(operator.options_type)


def flatten_option(value: object) -> object:
    """Returns an option as a torch operator takes it: a Scheme or tuple as a list of integers."""
    if isinstance(value, Scheme):
        return scheme_to_numbers(value)
    if isinstance(value, tuple):
        return list(value) or None  # Autograd would mistake an empty list for a list of tensors.
    return value


def _unflatten_option(annotation: object, value: Any) -> object:
    """Returns the option with this annotation that `flatten_option` turned into `value`."""
    if annotation == Scheme | None:
        return None if value is None else scheme_from_numbers(iter(value))
    if annotation == tuple[int, ...]:
        return tuple(value or ())
    return value
