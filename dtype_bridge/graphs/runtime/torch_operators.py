"""Each operator as a torch operator, for autograd, torch.compile, torch.export and meta tensors.

A torch operator takes only tensors and plain values, so a call's operands are flattened to
`tensors`, `facts` and `sizes`. `facts` are integers that say which operands are absent, plain or
quantized, and how. `sizes` are the shapes of the quantized ones. A quantized tensor's leaves are
its codes, scales and zero points. Its proxy is a blank float tensor that takes its gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import are_function_transforms_active, is_exporting, specialized
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.ops.operands import Operand, Operands, accumulator
from dtype_bridge.graphs.ops.operator import AnyOperator, Call, Output
from dtype_bridge.graphs.ops.table import OPERATORS
from dtype_bridge.graphs.runtime import eager, inference_operator
from dtype_bridge.graphs.runtime.flat_arguments import (
    ABSENT,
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
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import QuantizedSpec

_COMMON_ARGUMENTS = "Tensor[] tensors", "int[] facts", "SymInt[] sizes", "str? route", "bool strict"
_LATER_OPTIONS = "channels_last", "window", "softcap"  # The first exported programs lack them.
_NO_FP8_GRADIENT = (
    "No gradient flows through an FP8 output with no scale, and an operand requires one. "
    "Pass out_scale=, detach it, or call under torch.no_grad()."
)


def wants_gradient(x: Operand | None) -> bool:
    """Returns whether autograd would record a call on this operand now."""
    if isinstance(x, QuantizedTensor):
        return wants_gradient(x._proxy)
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _flat_results(results: Sequence[Operand]) -> list[Tensor]:
    """Returns the results as tensors. A quantized one comes as its proxy, and then its leaves.

    The proxy is a blank tensor of the values' shape and dtype, which takes their gradient.
    """
    tensors = []
    for y in results:
        if isinstance(y, QuantizedTensor):
            tensors += [blank_proxy(y.data, y.shape, y.dtype), *leaves_of(y)]
        else:
            tensors.append(y)
    return tensors


def _run_for_gradient(call: Call) -> Tensor:
    """Runs a call with one plain result, as a step of a backward pass."""
    (y,) = recorded(call)
    assert isinstance(y, Tensor)
    return y


def _operands_of(operator: AnyOperator, flat: FlatOperands) -> Operands:
    """Returns the operands from their flat form.

    A program exported by an older version may lack the last operands. Those are None.
    """
    operands, _ = unflatten_operands(flat)
    return completed(operator, operands)


def _returns_total(operator: AnyOperator, facts: Sequence[int]) -> bool:
    """Returns whether this is a norm with a residual, whose last output is x + residual.

    `facts` is that of FlatOperands. A norm has no quantized operand, so `facts[i]` is just PLAIN or
    ABSENT for operand i.
    """
    are_present = [facts[place] != ABSENT for place in operator.summands]
    return bool(are_present) and all(are_present)


def _schema(operator: AnyOperator) -> str:
    """Returns the schema of a torch operator: the common arguments, and then the options."""
    arguments = list(_COMMON_ARGUMENTS)
    for name, annotation in option_types(operator).items():
        default = "=None" if name in _LATER_OPTIONS else ""
        arguments.append(f"{SCHEMA_TYPES[annotation]} {name}{default}")
    return f"{operator.name}({', '.join(arguments)}) -> Tensor[]"


def _run(
    operator: AnyOperator,
    tensors: list[Tensor],
    facts: list[int],
    sizes: list[int],
    route: str | None,
    strict: bool,
    *option_values: object,
) -> list[Tensor]:
    """Runs a torch operator on real tensors, and returns its results as `_flat_results` does."""
    detached = [tensor.detach() for tensor in tensors]
    operands = _operands_of(operator, FlatOperands(detached, facts, sizes))
    options = unflatten_options(operator, option_values)
    results = eager.run(operator, options, operands, route, strict)
    assert results is not None  # Real, detached tensors always run eagerly.
    return _flat_results(results)


def _fake(
    operator: AnyOperator,
    tensors: list[Tensor],
    facts: list[int],
    sizes: list[int],
    route: str | None,
    strict: bool,
    *option_values: object,
) -> list[Tensor]:
    """Returns tensors with the shapes, strides and dtypes that `_run` would give."""
    operands = _operands_of(operator, FlatOperands(tensors, facts, sizes))
    options = unflatten_options(operator, option_values)
    outputs = checked_outputs(operator, options, operands)
    return _flat_results([blank_result(output, operands[0].device) for output in outputs])


def _save_for_backward(
    operator: AnyOperator, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]
) -> None:
    """Saves the call's arguments in `ctx`, and marks the outputs that have no gradient.

    Those are all but the first output and, for a norm with a residual, the last: x + residual.
    """
    tensors, facts, sizes, _route, _strict, *option_values = inputs
    ctx.facts = facts
    ctx.sizes = sizes
    ctx.option_values = option_values
    without_gradient = output[1:-1] if _returns_total(operator, facts) else output[1:]
    ctx.mark_non_differentiable(*without_gradient)
    ctx.save_for_backward(*tensors)


def _add_gradient_of_total(
    operator: AnyOperator, operand_grads: list[Tensor | None], grad_of_total: Tensor
) -> None:
    """Adds the gradient of a norm's last output, x + residual, to those of x and the residual.

    It replaces entries of `operand_grads`. An entry that is None is not wanted, and stays None.
    """
    for place in operator.summands:
        grad_through_norm = operand_grads[place]
        if grad_through_norm is not None:
            operand_grads[place] = grad_through_norm + grad_of_total


def _gradient_of_each_tensor(
    operand_grads: Sequence[Tensor | None], tensor_places: Sequence[int | None], tensor_count: int
) -> list[Tensor | None]:
    """Returns the operands' gradients in the order of the flat tensors.

    `tensor_places[i]` is the index of the tensor that takes the gradient of operand i, if any.
    Every other tensor, such as codes or scales, gets None.
    """
    tensor_grads: list[Tensor | None] = [None] * tensor_count
    for place, operand_grad in zip(tensor_places, operand_grads, strict=True):
        if place is not None:
            tensor_grads[place] = operand_grad
    return tensor_grads


def _backward(operator: AnyOperator, ctx: Any, grads: list[Tensor]) -> tuple[object, ...]:
    """Returns a list of a gradient or None for each tensor, then None for each other argument.

    Raises ArgumentError if the output was FP8 with no scale.

    `ctx` has what `_save_for_backward` saved, and `grads` has a gradient for each output.
    """
    tensors = ctx.saved_tensors
    grad = grads[0]  # Of the first output.
    is_fp8 = grad.dtype.itemsize == 1
    if is_fp8:
        raise ArgumentError(_NO_FP8_GRADIENT)

    flat = FlatOperands(tensors, ctx.facts, ctx.sizes)
    # For each operand, `tensor_places` has the index of the tensor that takes its gradient, if any.
    # For a quantized operand that is its proxy, a float tensor that stands for it in autograd.
    # `with_proxies` attaches it to the operand again, so that this pass can be differentiated too.
    operands, tensor_places = unflatten_operands(flat, with_proxies=True)
    # A program exported by an older version may lack the last operands.
    operands = completed(operator, operands)
    tensor_places += [None] * (len(operands) - len(tensor_places))
    wanted = [place is not None and tensors[place].requires_grad for place in tensor_places]
    options = unflatten_options(operator, ctx.option_values)

    device_type = "cpu" if grad.is_meta else grad.device.type  # Autocast does not know meta.
    # `_run_for_gradient` lets the operator run products of its backward pass on our kernels.
    with torch.autocast(device_type, enabled=False):
        operand_grads = operator.gradients(options, operands, grad, wanted, _run_for_gradient)
    if _returns_total(operator, ctx.facts):
        _add_gradient_of_total(operator, operand_grads, grad_of_total=grads[-1])

    tensor_grads = _gradient_of_each_tensor(operand_grads, tensor_places, len(tensors))
    # The other arguments get None. They are counted from `ctx`, because torch's dispatcher leaves
    # out trailing arguments that have their default values.
    other_grads = [None] * (len(ctx.needs_input_grad) - 1)
    return tensor_grads, *other_grads


def _define(operator: AnyOperator) -> Callable[..., list[Tensor]]:
    """Registers an operator with torch, with its gradients, and returns the torch operator."""
    run = functools.partial(_run, operator)
    fake = functools.partial(_fake, operator)
    defined = define(_schema(operator), run, fake)
    torch.library.register_autograd(
        defined,
        functools.partial(_backward, operator),
        setup_context=functools.partial(_save_for_backward, operator),
    )
    return defined


TORCH_OPERATORS = {operator.name: _define(operator) for operator in OPERATORS.values()}


def _in_torch_operations(call: Call) -> list[Operand]:
    """Computes the reference, since function transforms see only through torch's operations.

    Raises ArgumentError if the call asks for another route, or is strict on a GPU.
    """
    is_strict_on_gpu = call.strict and call.operands[0].device.type == "cuda"
    if call.route not in (None, "torch") or is_strict_on_gpu:
        raise ArgumentError("Under vmap and torch.func, operands are upcast, on the route 'torch'.")
    # The operands are dequantized to float32 or float64, and torch's own operators multiply them.
    dtype = accumulator(call.operator.factors(call.operands))
    return call.operator.compute(call.options, call.operands, reference_arithmetic(dtype))


def needs_no_autograd(tensors: Sequence[Tensor]) -> bool:
    """Returns whether torch.compile, not torch.export, is tracing, and no tensor wants a gradient.

    The call can then use the cheaper inference operator, which has no backward pass.
    """
    is_compiling = torch.compiler.is_compiling() and not is_exporting()
    return is_compiling and not any([wants_gradient(tensor) for tensor in tensors])


def _with_quantized_first(
    output: Output, scheme: Scheme, leaves: Sequence[Tensor], proxy: Tensor | None
) -> list[Operand]:
    """Returns the results of a call whose first is quantized, from the operator's flat tensors.

    `leaves` starts with that result's codes and scales, and then has any plain results, such as an
    amax. `proxy` takes the gradient of the quantized result, or is None if none is needed.
    """
    # Results are quantized along the last axis, or the last two if the scheme has 2-D blocks.
    axis = normalize_axis(-1, len(output.shape), scheme)
    shape = torch.Size(output.shape)
    spec = QuantizedSpec(scheme, shape, axis, output.dtype, swizzled=can_swizzle(scheme))
    links = None if proxy is None else Links(proxy)  # Where a QuantizedTensor keeps its proxy.
    quantized = from_leaves(spec, iter(leaves), links)
    return [quantized, *leaves[leaf_count(scheme) :]]


def _run_inference_operator(
    call: Call, flat: FlatOperands, option_values: Sequence[object]
) -> list[Tensor]:
    """Returns the leaves of a call's results, from the cheaper operator that has no gradient."""
    # That operator takes what is constant as JSON, so `specialized` first turns the tracer's
    # symbolic numbers into plain ones.
    plain_values = tuple([specialized(value) for value in option_values])
    plain_facts = specialized(flat.facts)
    text = inference_operator.as_text(
        call.operator.name, plain_facts, call.route, bool(call.strict), plain_values
    )
    return inference_operator.OPERATOR(flat.tensors, flat.sizes, text)


def recorded(call: Call) -> list[Operand]:
    """Returns a call's results, through a torch operator so that autograd and tracers record it.

    Under vmap and torch.func it computes the reference instead. Raises ArgumentError if a gradient
    would have to flow through an FP8 output with no scale.
    """
    operator, options, operands, route, strict, _ = call
    output = checked_outputs(operator, options, operands)[0]
    is_fp8 = output.dtype.itemsize == 1
    if is_fp8 and any([isinstance(x, Tensor) and wants_gradient(x) for x in operands]):
        raise ArgumentError(_NO_FP8_GRADIENT)
    if are_function_transforms_active():
        return _in_torch_operations(call)

    option_values = [flatten_option(value) for value in options]
    flat = flatten_operands(operands)
    # This holds under torch.compile, but not torch.export, if no tensor wants a gradient.
    if needs_no_autograd(flat.tensors):
        leaves = _run_inference_operator(call, flat, option_values)
        if output.scheme is None:
            return list(leaves)
        return _with_quantized_first(output, output.scheme, leaves, proxy=None)

    torch_operator = TORCH_OPERATORS[operator.name]
    results = torch_operator(
        flat.tensors, flat.facts, flat.sizes, route, bool(strict), *option_values
    )
    if output.scheme is None:
        return list(results)
    # A quantized result comes as a blank tensor for its gradient, and then its codes and scales.
    blank, *leaves = results
    return _with_quantized_first(output, output.scheme, leaves, proxy=proxy_for(blank))
