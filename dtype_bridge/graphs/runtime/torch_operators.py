"""An operator as a torch operator, for autograd, torch.compile, torch.export and meta tensors.

Such an operator takes only tensors and plain values. So the operands travel as one list of tensors
and two of integers, and each option as an argument of its own, typed by its annotation.
"""

import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.graphs.ops.operator import (
    Operand,
    Operands,
    Operator,
    Output,
    accumulator,
    reference_arithmetic,
)
from dtype_bridge.graphs.runtime.problem import checked_outputs
from dtype_bridge.tensors.gradients import blank_proxy
from dtype_bridge.tensors.kernels.backends import define
from dtype_bridge.tensors.layout import as_axis, axes_of, can_swizzle
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import Links, QuantizedTensor, assembled, tensors_of
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import TORCH_DTYPES, as_bytes, format_of, holder

_NAMES = list(FORMATS)
_ABSENT, _PLAIN, _QUANTIZED = range(3)
_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool", int: "int", float | None: "float?", str: "str", str | None: "str?",
    tuple[int, ...]: "int[]?", Scheme | None: "int[]?",
}  # fmt: skip
_NO_FP8_GRADIENT = (
    "No gradient flows through an FP8 output with no scale, and an operand requires one. "
    "Pass out_scale=, detach it, or call under torch.no_grad()."
)


def wants_gradient(x: Any) -> bool:
    if isinstance(x, QuantizedTensor):
        return x._proxy is not None
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _number(dtype: object) -> int:
    return _NAMES.index(format_of(dtype).name)


def _scheme_numbers(scheme: Scheme) -> list[int]:
    flags = int(scheme.global_scale), int(scheme.zero_point)
    return [
        _number(scheme.element),
        _number(scheme.scale),
        *flags,
        len(scheme.block),
        *scheme.block,
    ]


def _counted(numbers: Iterator[int]) -> list[int]:
    return [next(numbers) for _ in range(next(numbers))]


def _scheme_from(numbers: Iterator[int]) -> Scheme:
    element, scale, second, zero_point = (next(numbers) for _ in range(4))
    return _scheme(element, tuple(_counted(numbers)), scale, second, zero_point)


@functools.lru_cache(maxsize=256)
def _scheme(
    element: int, block: tuple[int, ...], scale: int, second: int, zero_point: int
) -> Scheme:
    return Scheme(_NAMES[element], block, _NAMES[scale], bool(second), bool(zero_point))


def _leaves(q: QuantizedTensor) -> list[Tensor]:
    return [as_bytes(tensor) for tensor in tensors_of(q) if tensor is not None]


def _from_leaves(leaves: Iterator[Tensor], scheme: Scheme, *facts: Any) -> QuantizedTensor:
    codes, scales = holder(format_of(scheme.element)), holder(format_of(scheme.scale))
    data, scale = next(leaves).view(codes), next(leaves).view(scales)
    second = next(leaves) if scheme.global_scale else None
    return assembled(
        data, scale, second, next(leaves).view(codes) if scheme.zero_point else None, scheme, *facts
    )


def _flattened(operands: Operands) -> tuple[list[Tensor], list[int], list[int]]:
    tensors, facts = [], []
    sizes = [0]  # Autograd would take an empty list for one of tensors.
    for x in operands:
        if isinstance(x, QuantizedTensor):
            proxy, axes = x._proxy, axes_of(x.axis)
            tensors += _leaves(x) + ([] if proxy is None else [proxy])
            facts += [_QUANTIZED, *_scheme_numbers(x.scheme), len(axes), *axes]
            facts += [x.ndim, _number(x.dtype), int(x.swizzled), int(proxy is not None)]
            sizes += x.shape
        else:
            tensors += [] if x is None else [x]
            facts.append(_ABSENT if x is None else _PLAIN)
    return tensors, facts, sizes


def _unflattened(
    tensors: Sequence[Tensor], facts: list[int], sizes: list[int]
) -> tuple[Operands, list[int | None]]:
    """The operands, and for each the place of the tensor that takes its gradient."""
    operands: list[Any] = []
    places: list[int | None] = []
    numbers, lengths, taken = iter(facts), iter(sizes[1:]), 0
    for kind in numbers:
        operand: Any = tensors[taken] if kind == _PLAIN else None
        differentiable = kind == _PLAIN
        if kind == _QUANTIZED:
            scheme, axis = _scheme_from(numbers), as_axis(_counted(numbers))
            rank, dtype, swizzled, differentiable = (next(numbers) for _ in range(4))  # type: ignore[assignment]
            shape = torch.Size([next(lengths) for _ in range(rank)])
            operand = _from_leaves(
                iter(tensors[taken:]),
                scheme,
                shape,
                axis,
                TORCH_DTYPES[_NAMES[dtype]],
                bool(swizzled),
            )
            taken += len(_leaves(operand))
        operands.append(operand)
        places.append(taken if differentiable else None)
        taken += differentiable
    return tuple(operands), places


def _plain_option(value: Any) -> Any:
    if isinstance(value, Scheme):
        return _scheme_numbers(value)
    return (list(value) or None) if isinstance(value, tuple) else value


def _option(kind: object, value: Any) -> Any:
    if kind == Scheme | None:
        return value and _scheme_from(iter(value))
    return tuple(value or ()) if kind == tuple[int, ...] else value


def _result_tensors(results: list[Operand]) -> list[Tensor]:
    """A quantized result comes as its proxy, and then its leaves."""
    y, *rest = results
    if isinstance(y, QuantizedTensor):
        return [blank_proxy(y.data, y.shape, y.dtype), *_leaves(y), *rest]  # type: ignore[list-item]
    return results  # type: ignore[return-value]


def _blank(output: Output, device: torch.device) -> Operand:
    y = output.empty(device)
    if output.scheme is None:
        return y
    return quantize(y, output.scheme, swizzle="rows" if can_swizzle(output.scheme) else False)


def define_for(operator: Operator, run: Callable[..., Any]) -> None:
    kinds = typing.get_type_hints(operator.options)

    def options_of(values: Sequence[Any]) -> Any:
        return operator.options(*map(_option, kinds.values(), values))

    def real(tensors: Any, facts: Any, sizes: Any, route: Any, strict: bool, *values: Any) -> Any:
        operands = _unflattened([tensor.detach() for tensor in tensors], facts, sizes)[0]
        return _result_tensors(run(operator, options_of(values), operands, route, strict))

    def fake(tensors: Any, facts: Any, sizes: Any, route: Any, strict: bool, *values: Any) -> Any:
        operands = _unflattened(tensors, facts, sizes)[0]
        outputs = checked_outputs(operator, options_of(values), operands)
        return _result_tensors([_blank(output, operands[0].device) for output in outputs])

    def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, ctx.facts, ctx.sizes, _, _, *ctx.values = inputs
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*tensors)

    def backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        tensors, grad = ctx.saved_tensors, grads[0]
        if grad.dtype.itemsize == 1:
            raise ArgumentError(_NO_FP8_GRADIENT)
        operands, places = _unflattened(tensors, ctx.facts, ctx.sizes)
        # With their proxies, quantized operands pass a second gradient on as well.
        operands = tuple(
            x._with(_links=Links(tensors[n]))
            if isinstance(x, QuantizedTensor) and n is not None
            else x
            for x, n in zip(operands, places, strict=True)
        )
        wanted = [n is not None and tensors[n].requires_grad for n in places]
        with torch.autocast("cpu" if grad.is_meta else grad.device.type, enabled=False):
            found = operator.gradients(options_of(ctx.values), operands, grad, wanted)
        by_place = dict(zip(places, found, strict=True))
        return [by_place.get(n) for n in range(len(tensors))], *[None] * (4 + len(kinds))

    options = "".join(f", {_SCHEMA_TYPES[kind]} {name}" for name, kind in kinds.items())
    arguments = f"Tensor[] tensors, int[] facts, SymInt[] sizes, str? route, bool strict{options}"
    defined = define(f"{operator.name}({arguments}) -> Tensor[]", real, fake)
    torch.library.register_autograd(defined, backward, setup_context=save)
    operator.recorded = defined


def recorded(
    operator: Operator, options: Any, operands: Operands, route: str | None, strict: bool
) -> list[Operand]:
    output = checked_outputs(operator, options, operands)[0]
    is_fp8 = output.dtype.itemsize == 1
    if is_fp8 and any([isinstance(x, Tensor) and wants_gradient(x) for x in operands]):
        raise ArgumentError(_NO_FP8_GRADIENT)
    if torch._C._are_functorch_transforms_active():  # They see through torch's operations alone.
        if route not in (None, "torch") or (strict and operands[0].device.type == "cuda"):
            raise ArgumentError(
                "Under vmap and torch.func, operands are widened, on the route 'torch'."
            )
        arithmetic = reference_arithmetic(accumulator(operator.factors(operands)))
        return operator.compute(options, operands, arithmetic)
    values = [_plain_option(value) for value in options]
    y, *rest = operator.recorded(*_flattened(operands), route, strict, *values)
    if output.scheme is None:
        return [y, *rest]
    scheme, count = output.scheme, 2 + output.scheme.global_scale + output.scheme.zero_point
    axis = (
        max(y.dim() - 1, 0) if len(scheme.block) < 2 or y.dim() < 2 else (y.dim() - 2, y.dim() - 1)
    )
    facts = y.shape, axis, y.dtype, can_swizzle(scheme), Links(y) if y.requires_grad else None
    return [_from_leaves(iter(rest[:count]), scheme, *facts), *rest[count:]]
