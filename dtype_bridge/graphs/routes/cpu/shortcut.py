"""Runs a linear or gated layer on its operands' leaves, with next to no work besides the kernels'.

An operand's leaves are its plain tensors: [values], or [codes, scales, ...] if it is quantized.
Every call of a converted layer on a few rows comes this way, so all is decided beforehand.
A shortcut takes the leaves of all the operands in one flat list, and returns the result's. If a
kernel's sums are not finite, it returns None, and the general run computes that call instead.
`problem.samples` are the operands as meta tensors, with None for each that the call leaves out.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dtype_bridge.graphs.ops import epilogue
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.gated import GATED_LINEAR
from dtype_bridge.graphs.ops.matmul import MATMUL, Matmul
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.routes.quantized_results import quantizer_of
from dtype_bridge.graphs.runtime.leaf_calls import all_leaves
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Run, RunWithShortcut, computed_with
from dtype_bridge.tensors.storage import WIDE_FLOATS

_CPU = torch.device("cpu")
# (the input's leaves, the weight's, bias, out) -> whether it has written x @ w^T + bias.
LeafProduct = Callable[[list[Tensor], list[Tensor], Tensor | None, Tensor], bool]
# The operands' leaves -> the result's, or None to leave the call to the general run.
OnLeaves = Callable[[list[Tensor]], list[Tensor] | None]


def _leaf_slices(operands: Sequence[Operand | None]) -> list[slice]:
    """Returns, for each operand, the slice of the call's flat list of leaves that holds its own.

    For a plain x, a weight of codes and scales, and no bias, they are 0:1, 1:3 and 3:3.
    """
    slices = []
    start = 0
    for operand in operands:
        end = start + len(all_leaves([operand]))
        slices.append(slice(start, end))
        start = end
    return slices


def _output_converter(problem: Problem) -> Callable[[Tensor, list[Tensor]], list[Tensor]]:
    """Returns a function from float32 values and any `out_scale` to the result's leaves.

    It casts the values to the output's dtype, or quantizes them if the output has a scheme.
    """
    output = problem.outputs[0]
    if output.scheme is None:
        dtype = output.dtype
        return lambda y, out_scale: [y if dtype == torch.float32 else y.to(dtype)]
    quantizer = quantizer_of(problem)

    def quantized(y: Tensor, out_scale: list[Tensor]) -> list[Tensor]:
        # `out_scale` has one tensor or none. `quantizer.found` quantizes y, and returns the codes
        # and the scales that it has computed. A copy of the given scale is the last leaf.
        given_scales = [scale.reshape(()).clone() for scale in out_scale]
        return [*quantizer.found(y, given_scales), *given_scales]

    return quantized


def _without_epilogue(problem: Problem, multiply: LeafProduct) -> OnLeaves:
    """Returns the shortcut for x @ w^T + bias, which the kernel writes in the output's dtype."""
    x_slice, w_slice, bias_slice, _residual, _out_scale = _leaf_slices(problem.samples)
    shape = problem.outputs[0].shape
    dtype = problem.outputs[0].dtype
    has_bias = bias_slice.stop > bias_slice.start

    def on_leaves(leaves: list[Tensor]) -> list[Tensor] | None:
        y = torch.empty(size=shape, dtype=dtype, device=_CPU)
        # There is no residual or `out_scale` here, so a bias is the last leaf.
        bias_values = leaves[-1] if has_bias else None
        is_finite = multiply(leaves[x_slice], leaves[w_slice], bias_values, y)
        return [y] if is_finite else None

    return on_leaves


def _with_epilogue(problem: Problem, multiply: LeafProduct) -> OnLeaves:
    """Returns the shortcut for a product with an activation, a residual or a quantized result.

    `multiply` writes x @ w^T + bias in float32, and torch applies the rest, in that order.
    """
    x_slice, w_slice, bias_slice, residual_slice, out_scale_slice = _leaf_slices(problem.samples)
    has_bias = bias_slice.stop > bias_slice.start
    shape = problem.outputs[0].shape
    to_result_leaves = _output_converter(problem)
    activation = epilogue.ACTIVATIONS.get(problem.options.activation)

    def on_leaves(leaves: list[Tensor]) -> list[Tensor] | None:
        y = torch.empty(size=shape, dtype=torch.float32, device=_CPU)
        bias_values = leaves[bias_slice.start] if has_bias else None
        if not multiply(leaves[x_slice], leaves[w_slice], bias_values, y):
            return None
        if activation is not None:
            y = activation(y)
        for addend in leaves[residual_slice]:  # There is one, or none.
            y.add_(addend)
        return to_result_leaves(y, leaves[out_scale_slice])

    return on_leaves


def _gated(problem: Problem, multiply_gate: LeafProduct, multiply_up: LeafProduct) -> OnLeaves:
    """Returns the shortcut for activation(x @ gate^T) * (x @ up^T).

    Each `multiply` takes (x, weight, bias, out), and returns whether its sums are finite. Neither
    product has a bias. Both are kept in float32 until the result is cast or quantized.
    """
    x_slice, gate_slice, up_slice, out_scale_slice = _leaf_slices(problem.samples)
    shape = problem.outputs[0].shape
    to_result_leaves = _output_converter(problem)
    activation = epilogue.ACTIVATIONS.get(problem.options.activation)

    def on_leaves(leaves: list[Tensor]) -> list[Tensor] | None:
        gates = torch.empty(size=shape, dtype=torch.float32, device=_CPU)
        ups = torch.empty_like(gates)
        if not multiply_gate(leaves[x_slice], leaves[gate_slice], None, gates):
            return None
        if not multiply_up(leaves[x_slice], leaves[up_slice], None, ups):
            return None
        if activation is not None:
            gates = activation(gates)
        ups.mul_(gates)
        return to_result_leaves(ups, leaves[out_scale_slice])

    return on_leaves


def _on_transposed(
    multiply: LeafProduct, x: list[Tensor], w: list[Tensor], bias: Tensor | None, out: Tensor
) -> bool:
    """Calls `multiply`, which wants a weight [out, in], with matmul's weight [in, out].

    That weight is a transposed view, so transposing its leaves back makes them contiguous.
    It returns what `multiply` does: whether `out` has been written.
    """
    contiguous_w = [leaf if leaf.is_contiguous() else leaf.mT for leaf in w]
    return multiply(x, contiguous_w, bias, out)


def _matmul_shortcut(problem: Problem, multiply: LeafProduct) -> OnLeaves | None:
    """Returns the shortcut for linear or matmul.

    It returns None for a bias that does not have one value for each output column.
    """
    operator = problem.operator
    assert isinstance(operator, Matmul)
    if operator is MATMUL:  # The other `Matmul` is linear, whose weight is [out, in] already.
        multiply = functools.partial(_on_transposed, multiply)
    only_adds_bias = operator.is_bare(problem.options, problem.samples)  # type: ignore[arg-type]
    if only_adds_bias:
        return _without_epilogue(problem, multiply)
    bias = problem.sample_named("bias")
    bias_fits_kernel = bias is None or tuple(bias.shape) == problem.outputs[0].shape[-1:]
    return _with_epilogue(problem, multiply) if bias_fits_kernel else None


def _shortcut(problem: Problem, products: list[LeafProduct]) -> OnLeaves | None:
    """Returns the shortcut for this operator and its options, or None if there is none.

    Only linear, matmul and gated_linear have one. Its output is floats of 16 bits or more or is
    quantized, and it gives no amax.

    `products` has a kernel for each weight: the gate's and then up's, or else just one.
    """
    output = problem.outputs[0]
    # For an FP8 output, the operator multiplies by 1 / out_scale. The shortcut's quantizer would
    # divide by out_scale, which can round differently.
    has_fixed_fp8 = output.scheme in epilogue.FP8_OUTPUT_SCHEMES
    if has_fixed_fp8:
        return None
    if problem.options.amax or output.dtype not in WIDE_FLOATS:
        return None
    if problem.operator is GATED_LINEAR:
        multiply_gate, multiply_up = products
        return _gated(problem, multiply_gate, multiply_up)
    if isinstance(problem.operator, Matmul):
        (multiply,) = products
        return _matmul_shortcut(problem, multiply)
    return None


def prepared(
    arithmetic_for: Callable[[Problem], Arithmetic],
    product_for: Callable[[Operand, Operand], LeafProduct | None],
    problem: Problem,
) -> Run:
    """Returns the problem's run, with a shortcut on leaves attached where one is possible.

    The general run multiplies with `arithmetic_for(problem)`. The shortcut needs a kernel for every
    product: `product_for(x, w)` returns it, or None if it does not take these operands.
    """
    run = computed_with(arithmetic_for)(problem)
    kernels_or_none = [product_for(product.x, product.w) for product in problem.products]
    kernels = [kernel for kernel in kernels_or_none if kernel is not None]
    lacks_a_kernel = len(kernels) < len(kernels_or_none)
    if lacks_a_kernel:
        return run
    shortcut = _shortcut(problem, kernels)
    if shortcut is None:
        return run
    return RunWithShortcut(run, shortcut)
