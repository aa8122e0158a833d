"""Each operator as a torch operator, for autograd, torch.compile, torch.export and meta tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import are_function_transforms_active, is_exporting, specialized
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.ops.operands import Operand, accumulator
from dtype_bridge.graphs.ops.operator import AnyOperator, Call
from dtype_bridge.graphs.ops.table import OPERATORS
from dtype_bridge.graphs.runtime import eager, inference_operator
from dtype_bridge.graphs.runtime.flat_arguments import (
    SCHEMA_TYPES,
    FlatOperands,
    completed,
    flatten_operands,
    flatten_option,
    option_types,
    unflatten_operands,
    unflatten_options,
)
from dtype_bridge.graphs.runtime.inference_operator import blank_result
from dtype_bridge.graphs.runtime.problem import checked_outputs
from dtype_bridge.tensors.base import Links
from dtype_bridge.tensors.gradients import blank_proxy, proxy_for
from dtype_bridge.tensors.kernels.backends import define
from dtype_bridge.tensors.layout import can_swizzle, normalize_axis
from dtype_bridge.tensors.leaves import from_leaves, leaf_count, leaves_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.spec import QuantizedSpec

_COMMON_ARGUMENTS = "Tensor[] tensors", "int[] facts", "SymInt[] sizes", "str? route", "bool strict"
_LATER_OPTIONS = "channels_last", "window", "softcap"  # The first exported programs lack them.
_NO_FP8_GRADIENT = (
    "No gradient flows through an FP8 output with no scale, and an operand requires one. "
    "Pass out_scale=, detach it, or call under torch.no_grad()."
)


def wants_gradient(x: Operand | None) -> bool:
    if isinstance(x, QuantizedTensor):
        return wants_gradient(x._proxy)
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _flat_results(results: Sequence[Operand]) -> list[Tensor]:
    """A quantized result comes as its proxy, and then its leaves."""
    tensors = []
    for y in results:
        if isinstance(y, QuantizedTensor):
            tensors += [blank_proxy(y.data, y.shape, y.dtype), *leaves_of(y)]
        else:
            tensors.append(y)
    return tensors


def _run_for_gradient(call: Call) -> Tensor:
    (y,) = recorded(call)
    assert isinstance(y, Tensor)
    return y


def _define(operator: AnyOperator) -> Callable[..., list[Tensor]]:
    annotations = option_types(operator)
    options_of = functools.partial(unflatten_options, operator)

    def real(
        tensors: list[Tensor],
        facts: list[int],
        sizes: list[int],
        route: str | None,
        strict: bool,
        *values: object,
    ) -> list[Tensor]:
        detached = [tensor.detach() for tensor in tensors]
        operands, _ = unflatten_operands(FlatOperands(detached, facts, sizes))
        operands = completed(operator, operands)
        results = eager.run(operator, options_of(values), operands, route, strict)
        assert results is not None
        return _flat_results(results)

    def fake(
        tensors: list[Tensor],
        facts: list[int],
        sizes: list[int],
        route: str | None,
        strict: bool,
        *values: object,
    ) -> list[Tensor]:
        operands, _ = unflatten_operands(FlatOperands(tensors, facts, sizes))
        outputs = checked_outputs(operator, options_of(values), completed(operator, operands))
        return _flat_results([blank_result(output, operands[0].device) for output in outputs])

    def is_summed(facts: list[int]) -> bool:
        """Whether the last output is the total of `operator.summands`, which are all plain."""
        return bool(operator.summands) and all(facts[place] for place in operator.summands)

    def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, ctx.facts, ctx.sizes, _route, _strict, *ctx.values = inputs
        ctx.mark_non_differentiable(*(output[1:-1] if is_summed(ctx.facts) else output[1:]))
        ctx.save_for_backward(*tensors)

    def backward(ctx: Any, grads: list[Tensor]) -> tuple[object, ...]:
        tensors, grad = ctx.saved_tensors, grads[0]
        if grad.dtype.itemsize == 1:
            raise ArgumentError(_NO_FP8_GRADIENT)
        # With their proxies, quantized operands pass a second gradient on as well.
        flat = FlatOperands(tensors, ctx.facts, ctx.sizes)
        operands, places = unflatten_operands(flat, with_proxies=True)
        operands = completed(operator, operands)
        places += [None] * (len(operands) - len(places))
        wanted = [place is not None and tensors[place].requires_grad for place in places]
        options = options_of(ctx.values)
        with torch.autocast("cpu" if grad.is_meta else grad.device.type, enabled=False):
            gradients = operator.gradients(options, operands, grad, wanted, _run_for_gradient)
        for place in operator.summands if is_summed(ctx.facts) else ():
            if (through_output := gradients[place]) is not None:
                gradients[place] = through_output + grads[-1]
        by_place = dict(zip(places, gradients, strict=True))
        # The dispatcher leaves out the last arguments where they have their defaults.
        of_other_arguments = [None] * (len(ctx.needs_input_grad) - 1)
        return [by_place.get(place) for place in range(len(tensors))], *of_other_arguments

    options = [
        f"{SCHEMA_TYPES[kind]} {name}{'=None' if name in _LATER_OPTIONS else ''}"
        for name, kind in annotations.items()
    ]
    arguments = [*_COMMON_ARGUMENTS, *options]
    defined = define(f"{operator.name}({', '.join(arguments)}) -> Tensor[]", real, fake)
    torch.library.register_autograd(defined, backward, setup_context=save)
    return defined


TORCH_OPERATORS = {operator.name: _define(operator) for operator in OPERATORS.values()}


def _in_torch_operations(call: Call) -> list[Operand]:
    """Function transforms see through torch's own operations alone."""
    is_strict_on_gpu = call.strict and call.operands[0].device.type == "cuda"
    if call.route not in (None, "torch") or is_strict_on_gpu:
        raise ArgumentError("Under vmap and torch.func, operands are upcast, on the route 'torch'.")
    dtype = accumulator(call.operator.factors(call.operands))
    return call.operator.compute(call.options, call.operands, reference_arithmetic(dtype))


def needs_no_autograd(tensors: Sequence[Tensor]) -> bool:
    """Whether torch.compile traces a call that no gradient can pass through."""
    is_compiling = torch.compiler.is_compiling() and not is_exporting()
    return is_compiling and not any([wants_gradient(tensor) for tensor in tensors])


def recorded(call: Call) -> list[Operand]:
    """Runs a call through its torch operator."""
    operator, options, operands, route, strict, _ = call
    output = checked_outputs(operator, options, operands)[0]
    is_fp8 = output.dtype.itemsize == 1
    if is_fp8 and any([isinstance(x, Tensor) and wants_gradient(x) for x in operands]):
        raise ArgumentError(_NO_FP8_GRADIENT)
    if are_function_transforms_active():
        return _in_torch_operations(call)
    values = [flatten_option(value) for value in options]
    tensors, facts, sizes = flatten_operands(operands)
    proxy = None
    if needs_no_autograd(tensors):
        constants = tuple([specialized(value) for value in values])
        text = inference_operator.as_text(
            operator.name, specialized(facts), route, bool(strict), constants
        )
        results = inference_operator.OPERATOR(tensors, sizes, text)
    else:
        results = TORCH_OPERATORS[operator.name](
            tensors, facts, sizes, route, bool(strict), *values
        )
        if output.scheme is not None:
            proxy, results = proxy_for(results[0]), results[1:]
    scheme = output.scheme
    if scheme is None:
        return list(results)
    axis = normalize_axis(-1, len(output.shape), scheme)
    shape = torch.Size(output.shape)
    spec = QuantizedSpec(scheme, shape, axis, output.dtype, swizzled=can_swizzle(scheme))
    quantized = from_leaves(spec, iter(results), None if proxy is None else Links(proxy))
    return [quantized, *results[leaf_count(scheme) :]]
