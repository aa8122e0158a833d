"""The CPU's product of 8-bit integers by int8 or int4 weights, whose sums are exact in int32.

An operand's leaves are its plain tensors: codes, scales, and any zero point. A weight is
[rows, depth], and the sums run along the depth. `NUMBERS` maps a dtype to the extension's number
for it, where 0 stands for no tensor. In a `StoredMatrix`, a weight's layout, one scale covers
`block_rows` rows by `block_depth` values.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.experts import each_expert
from dtype_bridge.graphs.ops.operands import Operand, element_of
from dtype_bridge.graphs.routes.cpu import shortcut
from dtype_bridge.graphs.routes.cpu.shortcut import LeafProduct
from dtype_bridge.graphs.routes.cpu.weight_only import by_slices
from dtype_bridge.graphs.routes.stored_matrix import StoredMatrix, stored_matrix
from dtype_bridge.graphs.runtime.problem import Problem, spec_of
from dtype_bridge.graphs.runtime.route import Candidate, Kernel, Upcast, fusion_of
from dtype_bridge.tensors.kernels import cpu
from dtype_bridge.tensors.kernels.cpu import NUMBERS
from dtype_bridge.tensors.leaves import leaves_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import PRESETS, Scheme

_CPU = torch.device("cpu")
# The last is what uint8 becomes in a checkpoint, whose layout has only signed integers.
_SCHEMES_WITH_ONE_SCALE = PRESETS["int8"], PRESETS["uint8"], Scheme("int8", zero_point=True)


def has_one_scale(x: QuantizedTensor) -> bool:
    """Returns whether it is 8-bit integers that all share a scale, and any zero point."""
    return x.scheme in _SCHEMES_WITH_ONE_SCALE and not x.batch_dims


def _has_one_weight_scale(stored: StoredMatrix) -> bool:
    """Returns whether one scale covers the weight, or each of its experts."""
    return stored.block_depth >= stored.depth and stored.block_rows >= stored.rows


def _takes_weight(stored: StoredMatrix) -> bool:
    """Returns whether the kernel reads these codes and scales, and their sums fit in int32.

    It reads int8 or int4 with no zero point. The scales are float32: one for the matrix, one for
    each row, or one for each group of a row, where a group is a multiple of 8 values.
    """
    takes_codes = stored.element.name in ("int8", "int4") and not stored.zero_point
    has_one_group_per_row = stored.block_depth >= stored.depth
    has_whole_groups = has_one_group_per_row or stored.block_depth % 8 == 0
    has_row_scales = stored.block_rows == 1 and has_whole_groups
    scales_fit = _has_one_weight_scale(stored) or has_row_scales
    takes_scales = stored.scale.data_type == DataType.FLOAT32 and scales_fit
    sums_fit_int32 = stored.depth <= extension.DEEPEST_SUM
    return takes_codes and takes_scales and sums_fit_int32


def _leaf_product(x: Operand, w: Operand) -> LeafProduct | None:
    """Returns a function that multiplies operands in the schemes and layouts of `x` and `w`.

    That function takes any number of rows, and one weight matrix: for a stack, one expert's.
    The result is None if the kernel does not take these schemes or the weight's layout.
    """
    stored = stored_matrix(w)
    if stored is None or not _takes_weight(stored):
        return None
    # The input is int8 with a scale for each row, or int8 or uint8 with one scale.
    if not isinstance(x, QuantizedTensor):
        return None
    is_by_row = x.scheme == PRESETS["int8_row"] and x.axis == x.ndim - 1
    if not is_by_row and not has_one_scale(x):
        return None
    multiplier = extension.IntegerMultiplier(
        rows=stored.rows,
        depth=stored.depth,
        bits=stored.element.bits,
        group_depth=stored.block_depth,
        one_scale=_has_one_weight_scale(stored),
        x_is_signed=element_of(x).is_signed,
        x_has_one_scale=not is_by_row,
    )
    columns = stored.rows  # Of the result.
    is_x_contiguous = all(leaf.is_contiguous() for leaf in leaves_of(x))

    def product(
        x_leaves: list[Tensor], w_leaves: list[Tensor], bias: Tensor | None, out: Tensor
    ) -> bool:
        """Writes x @ w^T + bias into `out`, and returns whether that is finite."""
        if not is_x_contiguous:
            x_leaves = [leaf.contiguous() for leaf in x_leaves]
        bias_type = 0 if bias is None else NUMBERS[bias.dtype]
        x_rows = out.numel() // columns
        # A hot path, so the arguments go by position. _C.pyi names them.
        return multiplier.multiply(
            x_leaves,
            w_leaves,
            None if bias is None else bias.contiguous(),
            out,
            (bias_type, NUMBERS[out.dtype]),
            x_rows,
            torch.get_num_threads(),
            cpu.instruction_set,
        )

    return product


def _indexed_leaves(leaves: list[Tensor], index: int | slice) -> list[Tensor]:
    """Returns the leaves of `operand[index]`, which is some rows of x or one expert of w.

    A leaf with no axes is a scale or zero point of the whole tensor, and stays as it is.
    """
    return [leaf[index] if leaf.dim() else leaf for leaf in leaves]


def _multiply_experts(
    product: LeafProduct, x: QuantizedTensor, w: QuantizedTensor, offsets: Tensor, out: Tensor
) -> None:
    """Writes each expert's rows of x times its weight into the same rows of `out`.

    An expert whose result is not finite is computed again in float32.
    """
    x_leaves = leaves_of(x)
    w_leaves = leaves_of(w)
    for expert, start, end in each_expert(offsets, math.prod(x.shape[:-1])):
        rows = slice(start, end)
        expert_x = _indexed_leaves(x_leaves, rows)
        expert_w = _indexed_leaves(w_leaves, expert)
        is_finite = product(expert_x, expert_w, None, out[rows])  # There is no bias.
        if not is_finite:
            by_slices(x.dequantize(torch.float32)[rows], w, expert, bias=None, out=out[rows])


def _arithmetic(problem: Problem) -> Arithmetic:
    """Returns the arithmetic that multiplies the problem's operands as integers.

    A gated layer's two weights may differ in scheme, so there is a kernel for each weight's spec.
    """
    kernels = {spec_of(p.w): _leaf_product(p.x, p.w) for p in problem.products}
    # With one kernel, a call need not find the weight's spec to look it up.
    only_kernel = next(iter(kernels.values())) if len(kernels) == 1 else None

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Returns x @ w^T + bias, or with `offsets` each expert's product with its rows.

        Experts get no bias here, so their calls pass None for it.
        A result that is not finite may only have overflowed, so it is computed again in float32.
        """
        assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor)
        product = only_kernel or kernels[spec_of(w)]
        assert product is not None
        shape = (*x.shape[:-1], w.shape[-2])
        if offsets is not None:
            # Rows that belong to no expert stay zero.
            out = torch.zeros(size=shape, dtype=dtype, device=_CPU)
            _multiply_experts(product, x, w, offsets, out)
            return out
        out = torch.empty(size=shape, dtype=dtype, device=_CPU)
        is_finite = product(leaves_of(x), leaves_of(w), bias, out)
        if not is_finite:  # `by_slices` multiplies in float32. A lone matrix is expert 0.
            by_slices(x.dequantize(torch.float32), w, expert=0, bias=bias, out=out)
        return out

    return Arithmetic(torch.float32, multiply)


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Yields the one candidate, if the kernel takes every product."""
    if all(_leaf_product(product.x, product.w) for product in problem.products):
        # `prepared` gives the general run, with a quicker path on bare leaves where there is one.
        kernel = Kernel("usual", functools.partial(shortcut.prepared, _arithmetic, _leaf_product))
        reason = "The CPU multiplies integers, with exact sums."
        yield Candidate(
            "integers",
            Upcast.NONE,
            fusion_of(problem),
            reason,
            lambda: iter([kernel]),
            is_proven=True,
        )
