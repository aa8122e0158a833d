"""The functional operators: which are quantized, which pass a type through, and their spellings.

An operator's static scales are rows of a table, one for each input: a float32 scale and a zero
point. An operator's `graph` is our function for it, such as `linear`, which takes quantized
operands. One that has none runs torch's own function on dequantized values.
"""

import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.functional import conv, conv_transpose, linear, matmul
from dtype_bridge.graphs.runtime.dispatch import Result
from dtype_bridge.graphs.runtime.torch_operators import needs_no_autograd
from dtype_bridge.models.layers.activations import (
    autocast_dtype,
    dequantized,
    fixed_scales,
    input_axis,
)
from dtype_bridge.models.layers.kinds import CONV, CONV_TRANSPOSE, LINEAR, Kind
from dtype_bridge.models.onnx import rounding
from dtype_bridge.models.onnx.exporter import FixedScale, float_from_bits, is_exporting_to_onnx
from dtype_bridge.models.plans.entries import OperatorPlan
from dtype_bridge.tensors.casts import cast, decode, encode
from dtype_bridge.tensors.inputs import InputFormat, quantized_input
from dtype_bridge.tensors.layout import Axis
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import WIDE_FLOATS, as_bytes, format_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class TracedOperator(NamedTuple):
    kind: str
    spellings: str  # Names in torch, torch.Tensor and torch.nn.functional.
    # Which inputs must already be 8-bit data for it to be worth quantizing: "none", "any" or "all".
    # An operator with no such rule only passes its input's type through.
    needs: str | None = None
    operands: tuple[str, ...] = ()  # The names of its leading arguments.
    weight: Kind | None = None  # How the second of those is quantized, if it is a weight.
    graph: Callable[..., Result] | None = None  # Without one, it runs on dequantized values.


_WEIGHTED = ("input", "weight")
_PAIR = ("input", "other")
_POOLS = (
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d mean"
)
# fmt: off
TABLE = (
    TracedOperator("linear", "linear", "none", _WEIGHTED, LINEAR, linear),
    TracedOperator("conv", "conv1d conv2d conv3d", "none", _WEIGHTED, CONV, conv),
    TracedOperator("conv_transpose", "conv_transpose1d conv_transpose2d conv_transpose3d", "none",
             _WEIGHTED, CONV_TRANSPOSE, conv_transpose),
    TracedOperator("embedding_bag", "embedding_bag", "none", _WEIGHTED, LINEAR),
    TracedOperator("matmul", "matmul __matmul__", "any", _PAIR, None, matmul),
    TracedOperator("bmm", "bmm", "any", ("input", "mat2"), None, matmul),
    TracedOperator("add", "add add_ __add__ __iadd__", "all", _PAIR),
    TracedOperator("mul", "mul mul_ multiply multiply_ __mul__ __imul__", "all", _PAIR),
    TracedOperator("cat", "cat concat concatenate", "all", ("tensors",)),
    TracedOperator("relu", "relu relu_"),
    TracedOperator("batch_norm", "batch_norm"),
    TracedOperator("clamp", "relu6 hardtanh hardtanh_"),
    TracedOperator("pool", _POOLS),
    TracedOperator("dropout", "dropout dropout1d dropout2d dropout3d"),
    TracedOperator("shape", "flatten unflatten view reshape permute transpose t squeeze unsqueeze "
                      "expand contiguous clone detach split chunk unbind __getitem__ T mT"),
)
# fmt: on


def _torch_functions_named(name: str) -> list[Callable[..., Any]]:
    """Returns the functions of this name, as `__torch_function__` is given them."""
    # torch.embedding_bag takes other arguments than the functional one.
    owners = [functional] if name == "embedding_bag" else [torch, Tensor, functional]
    members = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
    # A property such as `Tensor.T` arrives as its `__get__`.
    return [member if callable(member) else member.__get__ for member in members]


OPERATORS = {
    function: operator
    for operator in TABLE
    for name in operator.spellings.split()
    for function in _torch_functions_named(name)
}
_IN_PLACE = {
    function
    for name in ("add_", "__iadd__", "mul_", "multiply_", "__imul__")
    for function in _torch_functions_named(name)
}


class TracedCall(NamedTuple):
    """A call that can be quantized."""

    operator: TracedOperator
    function: Callable[..., Tensor]
    operands: list[Any]
    args: Args  # Those after the operands.
    kwargs: Kwargs

    def inputs(self) -> list[list[Tensor]]:
        """Returns the activations, in lists that share one scale.

        `a + b` gives [[a], [b]], `cat([a, b])` gives [[a, b]], and `linear(x, w)` gives [[x]].
        embedding_bag gives [], as it has only indices and a weight.
        """
        if self.operator.kind == "cat":
            return [list(self.operands[0])]
        if self.operator.weight is None:
            return [[x] for x in self.operands]
        # Of the operators with a weight, only embedding_bag has no function of ours, or `graph`.
        return [[self.operands[0]]] if self.operator.graph else []


def _is_dense_float(x: object) -> bool:
    """Whether it is a dense floating tensor with at least one axis."""
    if not isinstance(x, Tensor):
        return False
    return x.dtype in WIDE_FLOATS and x.dim() > 0 and x.layout == torch.strided and not x.is_nested


def as_call(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> TracedCall | None:
    """Returns a torch function's call, with its operands set apart, if it can be quantized.

    It is None for other functions, for arithmetic on integers or with a scalar, for a call with
    `out`, and for a weight that is a vector.
    """
    operator = OPERATORS.get(function)
    # One with no `needs`, such as relu or view, is in the table but is never quantized itself.
    if operator is None or operator.needs is None:
        return None
    if kwargs.get("out") is not None:
        return None

    # Part the operands from the other arguments. An operand comes by position or by keyword.
    operand_names = operator.operands
    operand_count = len(operand_names)
    by_position = args[:operand_count]
    by_keyword = [kwargs.get(name) for name in operand_names[len(args) :]]
    operands: list[Any] = [*by_position, *by_keyword]
    other_args = args[operand_count:]
    other_kwargs = {key: value for key, value in kwargs.items() if key not in operand_names}
    call = TracedCall(operator, function, operands, other_args, other_kwargs)

    # The activations, and any weight, all have to be dense floating tensors.
    if operator.weight is not None:
        weight = operands[1]
        if not _is_dense_float(weight) or weight.dim() < 2:
            return None
    activations = [x for shared in call.inputs() for x in shared]
    return call if all([_is_dense_float(x) for x in activations]) else None


def scale_rows(entry: OperatorPlan) -> Tensor:
    """Returns an operator's static scales as [inputs, 2]: each input's scale and zero point.

    A scheme without a zero point has 0 there. They are float32, viewed as int32 so that `.half()`
    leaves them alone.
    """
    assert entry.activations is not None
    rows = torch.zeros(len(entry.input_ranges), 2, dtype=torch.float32, device="cpu")
    for row, span in zip(rows, entry.input_ranges, strict=True):
        # The scale of this calibrated range, as {"scale": ...} with any "zero_point".
        fixed = fixed_scales(entry.activations, span)
        # With a global scale, as in NVFP4, only that one is static.
        scale = fixed["global_scale"] if "global_scale" in fixed else fixed["scale"]
        row[0] = cast(scale, "float32")
        if "zero_point" in fixed:
            row[1] = decode(as_bytes(fixed["zero_point"]), entry.activations.element)
    return rows.view(torch.int32)


def _static_scales(scheme: Scheme, row: Tensor) -> list[Tensor]:
    """Turns the float32 pair [scale, zero point] into the list that `quantized_input` takes.

    That has the scale, and then the zero point as a code if the scheme has one.
    """
    scale = row[0]
    if not scheme.zero_point:
        return [scale]
    return [scale, encode(row[1], scheme.element)]


def _rounded(x: Tensor, how: InputFormat, row: Tensor) -> Tensor:
    """Returns the values of x once it is quantized under a row's scale and zero point.

    `how` has the scheme and its axis. `row` is the float32 pair [scale, zero point].
    """
    element = format_of(how.scheme.element)
    has_one_scale = not how.scheme.block and not how.scheme.global_scale
    has_one_integer_scale = element.kind == "int" and has_one_scale
    # `needs_no_autograd` holds only under torch.compile, for a call that takes no gradient.
    can_be_fused = has_one_integer_scale and x.dtype != torch.float64 and needs_no_autograd([x])
    if not can_be_fused:
        return quantized_input(x, how, _static_scales(how.scheme, row)).dequantize()
    # Integers with one scale are rounded in torch's own operators, which Inductor can fuse.
    scale, zero_point = row.unbind()
    levels = (x.float() / scale).nan_to_num(0)  # An integer has no NaN.
    # Adding the zero point, clamping and subtracting it again is the same as shifting the limits.
    levels = levels.clamp(element.min - zero_point, element.max - zero_point)
    largest = torch.finfo(x.dtype).max  # Rounding up must not overflow float16, say.
    return (levels.round() * scale).clamp(-largest, largest).to(x.dtype)


def _rounded_for_onnx(x: Tensor, scheme: Scheme, axis: Axis, row: Tensor) -> Tensor:
    """Returns the values of x once it is quantized, in operators that ONNX takes.

    `row` is the float32 pair [scale, zero point], viewed as int32.
    """
    scale, zero_point = float_from_bits(row).unbind()
    fixed = FixedScale(scale, zero_point if scheme.zero_point else None)
    return rounding.rounded(x, scheme, axis, fixed)


def _operands_for_onnx(call: TracedCall, entry: OperatorPlan, rows: Tensor) -> list[Any]:
    """Returns the values that the quantized operands have, in operators that ONNX takes.

    Each input is quantized with its static scale and dequantized again. So is any weight, with a
    scale of its own. `rows` begins with the operator's `scale_rows`.
    """
    scheme = entry.activations
    weight_kind = call.operator.weight
    operands = list(call.operands)
    assert scheme is not None
    spatial_axes = operands[1].dim() - 2 if weight_kind else 0  # A weight has two more axes.
    axis = input_axis(scheme, spatial_axes)

    if call.operator.kind == "cat":  # Its one operand is a list, whose tensors share the first row.
        return [[_rounded_for_onnx(x, scheme, axis, rows[0]) for x in operands[0]]]
    for index in range(len(entry.input_ranges)):
        operands[index] = _rounded_for_onnx(operands[index], scheme, axis, rows[index])
    if weight_kind is not None and entry.scheme is not None:
        weight = operands[1]
        weight_axis = weight_kind.axis(entry.scheme, weight.dim())
        # None stands for its static scale. It has none, and is scaled by its own values.
        operands[1] = rounding.rounded(weight, entry.scheme, weight_axis, None)
    return operands


def _call_with_operands(call: TracedCall, values: list[Any], write: bool) -> Tensor:
    """Returns the result of the call with `values` in place of its operands.

    With `write`, an in-place function such as `add_` also updates the call's own first operand.
    """
    y = call.function(*values, *call.args, **call.kwargs)
    if write and call.function in _IN_PLACE:
        return call.operands[0].copy_(y)
    return y


def _quantized_operands(call: TracedCall, entry: OperatorPlan, rows: Tensor) -> list[Any]:
    """Returns the call's operands, quantized. `rows` begins with the operator's `scale_rows`.

    Only our own operators take quantized activations. For any other function, such as `add`, they
    are dequantized again.
    """
    operator = call.operator
    operands = list(call.operands)
    scheme = entry.activations
    assert scheme is not None
    has_own_operator = operator.graph is not None
    # The rows are held as int32, so that a cast of the model leaves them alone.
    own_rows = rows[: len(entry.input_ranges)].view(torch.float32).unbind()
    if has_own_operator:
        # Our own operators get the dtype that autocast would give torch's.
        dtype = autocast_dtype(operands[0])
        if dtype is not None:
            operands = [x.to(dtype) for x in operands]
    spatial_axes = operands[1].dim() - 2 if operator.weight else 0  # A weight has two more axes.
    how = InputFormat(scheme, input_axis(scheme, spatial_axes), swizzled=False)

    if operator.kind == "cat":  # Its one operand is a list, whose tensors share the first row.
        return [[_rounded(x, how, own_rows[0]) for x in operands[0]]]
    for index, row in enumerate(own_rows):
        if has_own_operator:
            operands[index] = quantized_input(operands[index], how, _static_scales(scheme, row))
        else:
            operands[index] = _rounded(operands[index], how, row)

    # A weight has no static scale. It is quantized anew at each call, in `entry.scheme`.
    if operator.weight is not None and entry.scheme is not None:
        weight = operands[1]
        weight_axis = operator.weight.axis(entry.scheme, weight.dim())
        operands[1] = quantize(weight, entry.scheme, weight_axis)
    return operands


def run_quantized(
    call: TracedCall, entry: OperatorPlan, rows: Tensor, write: bool = True
) -> Tensor:
    """Runs the call on quantized operands.

    `rows` begins with a row of [scale, zero point] for each input, as `scale_rows` gives them.
    Without `write`, an in-place function such as `add_` leaves its first operand unchanged.
    """
    if is_exporting_to_onnx():
        return _call_with_operands(call, _operands_for_onnx(call, entry, rows), write)
    operands = _quantized_operands(call, entry, rows)
    if call.operator.graph is not None:
        return typing.cast(Tensor, call.operator.graph(*operands, *call.args, **call.kwargs))
    return _call_with_operands(call, [dequantized(x) for x in operands], write)
