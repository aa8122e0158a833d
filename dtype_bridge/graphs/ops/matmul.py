"""matmul and linear: activation(a @ b + bias) + residual.

The factors are a and b. The epilogue is what follows their product: the activation, the residual,
the amax and the output's type. An operand's place is its index in (a, b, bias, residual,
out_scale). `arithmetic.multiply(x, w, offsets, bias, dtype)` is a back end's x @ w^T + bias. Its
offsets are for a stack of experts, so they are always None here.
"""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import buckets, epilogue
from dtype_bridge.graphs.ops.arithmetic import Arithmetic, Product
from dtype_bridge.graphs.ops.epilogue import Epilogue, ProductOperator
from dtype_bridge.graphs.ops.operands import Operand, check_factors, gradient_dtype, values_of
from dtype_bridge.graphs.ops.operator import Call, Output, RunCall
from dtype_bridge.graphs.ops.parts import TILE, OutputAxis, Part, parts_along
from dtype_bridge.tensors.quantized import QuantizedTensor

MatmulOperands = tuple[Operand, Operand, Tensor | None, Tensor | None, Tensor | None]
_A, _B, _BIAS, _RESIDUAL = range(4)  # Places among the operands.


class _AlignedOperand(NamedTuple):
    """How an operand's axes line up with those of the output."""

    place: int
    shape: Sequence[int]
    axes: list[int]  # Its own axis along each axis of the output, or a negative number for none.


def batch_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """Returns what the axes before the last two of these shapes broadcast to.

    Raises ArgumentError if they do not broadcast.
    """
    rank = max(len(a), len(b), 2)
    padded_a = (1,) * (rank - len(a)) + tuple(a)
    padded_b = (1,) * (rank - len(b)) + tuple(b)
    batch = []
    for a_size, b_size in zip(padded_a[:-2], padded_b[:-2], strict=True):
        if a_size != b_size and a_size != 1 and b_size != 1:
            raise ArgumentError(f"The batches of {tuple(a)} and {tuple(b)} do not broadcast.")
        batch.append(b_size if a_size == 1 else a_size)
    return tuple(batch)


def _broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Returns whether a tensor of `shape` can be expanded to `target`."""
    if len(shape) > len(target):
        return False
    from_the_last_axis = zip(shape[::-1], target[::-1], strict=False)
    return all([size == 1 or size == target_size for size, target_size in from_the_last_axis])


def _axes_along(output_axis: int, size: int, operands: Sequence[_AlignedOperand]) -> dict[int, int]:
    """Returns which axis of which operand to slice, when the output is sliced on `output_axis`.

    `size` is the output's along that axis. The result maps an operand's index to its own axis, and
    leaves out one that lacks the axis or is broadcast along it. For a [M, K] @ b [K, N], the
    output's axis 1 gives {_B: 1}.
    """
    axis_by_place = {}
    for operand in operands:
        axis = operand.axes[output_axis]
        if axis >= 0 and operand.shape[axis] == size:
            axis_by_place[operand.place] = axis
    return axis_by_place


def _product_gradients(
    a: Tensor, b: Tensor, grad: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the gradients of a and b in `a @ b`, with None for one that is not wanted.

    `grad` is that of the product, and `wanted` has a flag for each operand's place. Either factor
    may be a vector, a matrix or a batch. A gradient is summed over the axes that were broadcast.
    """
    left = a  # These two are a and b as matrices, or as batches of them.
    right = b
    if b.dim() == 1:  # A vector becomes one column.
        right = b[:, None]
        grad = grad[..., None]
    if right.dim() == 2:  # The batch folds into the rows, so that one product sums over it.
        left = torch.atleast_2d(a).flatten(0, -2)
        grad = torch.atleast_2d(grad).flatten(0, -2)
    elif a.dim() == 1:  # A vector becomes one row.
        left = a[None]
        grad = grad[..., None, :]
    grad_a = grad_b = None
    if wanted[_A]:
        grad_a = (grad @ right.mT).sum_to_size(left.shape).reshape(a.shape)
    if wanted[_B]:
        grad_b = (left.mT @ grad).sum_to_size(right.shape).reshape(b.shape)
    return grad_a, grad_b


class Matmul(ProductOperator[Epilogue, MatmulOperands]):
    name = "matmul"
    options_type = Epilogue
    operand_names = "a", "b", "bias", "residual", "out_scale"
    weight_names = ("b",)
    addend_names = "bias", "residual"
    transposes_b: ClassVar[bool] = False  # Whether b is [N, K], as a layer's weight is.

    def shape(self, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
        """Checks the shapes of the factors, and returns the output's, as torch.matmul has it."""
        if self.transposes_b and len(b) != 2:
            raise ArgumentError(f"A linear weight is [out, in], but the shape is {tuple(b)}.")
        # This shape is [..., K, N], or [K] for a vector.
        b_as_multiplied = tuple(b)[::-1] if self.transposes_b else tuple(b)
        b_has_columns = len(b_as_multiplied) > 1
        summed_axis = -2 if b_has_columns else 0
        # The shape of a scalar is empty, and is refused too.
        if not a or not b or a[-1] != b_as_multiplied[summed_axis]:
            hint = "" if self.transposes_b else " A weight [N, K] enters a matmul as w.mT."
            raise ArgumentError(f"The inner sizes of {tuple(a)} and {tuple(b)} do not match.{hint}")
        rows = a[-2:-1]  # A vector has neither rows nor columns.
        columns = b_as_multiplied[-1:] if b_has_columns else ()
        return (*batch_shape(a, b_as_multiplied), *rows, *columns)

    def outputs(self, options: Epilogue, operands: MatmulOperands) -> list[Output]:
        """Checks the types and shapes, and returns the output and any amax."""
        a, b, bias, residual, out_scale = operands
        check_factors([a, b])
        shape = self.shape(a.shape, b.shape)
        addends = {"bias": bias, "residual": residual}
        # This checks the dtypes of the addends, and gives the shape and type of each result.
        outputs = epilogue.outputs(options, [a, b], addends, out_scale, shape)
        if bias is not None and not _broadcasts_to(bias.shape, shape):
            raise ArgumentError(f"A bias of shape {tuple(bias.shape)} does not fit {shape}.")
        if residual is not None and tuple(residual.shape) != shape:
            raise ArgumentError(
                f"residual has shape {tuple(residual.shape)}, not the output's {shape}."
            )
        return outputs

    def _as_linear_weight(self, b: Operand) -> Operand | None:
        """Returns the second operand as [N, K], or None unless it is one matrix."""
        if self.transposes_b:
            return b
        # With `batch_dims`, b is a batch of separately scaled vectors, not one matrix.
        if b.ndim != 2 or (isinstance(b, QuantizedTensor) and b.batch_dims):
            return None
        return b.mT

    def products(self, options: Epilogue, operands: MatmulOperands) -> list[Product]:
        """Returns the one product with a weight, or none if b is a vector or a batch."""
        a, b, bias, *_ = operands
        w = self._as_linear_weight(b)
        if w is None:
            return []
        # The product adds the bias itself only if nothing but rounding follows.
        fused_bias = bias if self.is_bare(options, operands) else None
        return [Product(a, w, bias=fused_bias)]

    def is_bare(self, options: Epilogue, operands: MatmulOperands) -> bool:
        """Returns whether nothing follows the product but a bias [N] and rounding."""
        a, b, bias, residual, _ = operands
        out_features = b.shape[0] if self.transposes_b else b.shape[-1]
        takes_bias = bias is None or (b.ndim == 2 and bias.shape == (out_features,))
        return takes_bias and residual is None and epilogue.is_plain(options, a)

    def finish(self, options: Epilogue, sums: Tensor, operands: MatmulOperands) -> list[Operand]:
        """Adds the bias to the product's sums, and returns the output and any amax."""
        a, _, bias, residual, out_scale = operands
        biased = sums if bias is None else sums + bias
        return epilogue.finished(options, biased, a, out_scale, residual)

    def compute(
        self, options: Epilogue, operands: MatmulOperands, arithmetic: Arithmetic
    ) -> list[Operand]:
        """Returns the output and any amax. `multiply` adds the bias, if nothing else follows."""
        a, b, bias, residual, out_scale = operands
        w = self._as_linear_weight(b)  # b as [N, K].
        if w is None:  # b is a vector or a batch, which torch multiplies.
            sums = values_of(a, arithmetic.dtype) @ values_of(b, arithmetic.dtype)
            return self.finish(options, sums, operands)
        # `multiply` can add a bias [N] itself, but no other bias and no residual.
        adds_only_bias = residual is None and (bias is None or bias.shape == w.shape[:1])
        # A fast path for a model's layers, which gives what the next `if` would. With no epilogue,
        # the output has the dtype of a, unless that is a one-byte type: plain FP8 or int8.
        if adds_only_bias and options is epilogue.NO_EPILOGUE and a.dtype.itemsize > 1:
            return [arithmetic.multiply(a, w, None, bias, a.dtype)]
        dtype, _ = epilogue.result_type(options, a, out_scale)
        if adds_only_bias and epilogue.is_plain(options, a):  # The epilogue would only round.
            return [arithmetic.multiply(a, w, None, bias, dtype)]
        # The bare product stays in float32 or float64. `finish` adds the bias and the epilogue.
        sums = arithmetic.multiply(a, w, None, None, epilogue.sum_dtype([a, b], dtype))
        return self.finish(options, sums, operands)

    def row_operands(self, options: Epilogue, operands: MatmulOperands) -> tuple[int, ...]:
        """Returns the indexes of a and any residual, or () if their rows cannot be padded."""
        a, b, bias, residual, _ = operands
        bias_spans_rows = bias is not None and (bias.dim() > 2 or math.prod(bias.shape[:-1]) > 1)
        if b.ndim != 2:  # Padding flattens a to [rows, K], which is done only if b is one matrix.
            return ()
        if bias_spans_rows:  # A bias such as [M, N] would no longer fit the padded rows.
            return ()
        # Nor can rows be padded if a, or the output, is quantized in a way that padding upsets.
        if not buckets.is_matrix_of_rows(a) or not epilogue.keeps_rows_apart(options):
            return ()
        return (_A,) if residual is None else (_A, _RESIDUAL)

    def fixed_sizes(self, operands: MatmulOperands) -> list[tuple[int, ...]]:
        """Returns the shape of b if it is one matrix, as a layer's weight is, and else nothing."""
        _, b, *_ = operands
        is_weight = b.ndim == 2  # In a batched product, both operands change size.
        return super().fixed_sizes(operands) if is_weight else []

    def _factor_axes(self, a: Operand, b: Operand) -> tuple[list[int], list[int]]:
        """Returns the axis of a, and that of b, along each axis of the output.

        A negative number says that the operand lacks the axis. For a [B, M, K] and b [K, N], the
        output is [B, M, N], and this returns [0, 1, -1] and [-1, -1, 1].
        """
        batch_rank = len(batch_shape(a.shape, b.shape))
        a_row_axis = a.ndim - 2  # Each operand's batch axes end before this axis.
        b_row_axis = b.ndim - 2
        # Batch axes align at their ends, so those that an operand lacks come out negative.
        axes_of_a = list(range(a_row_axis - batch_rank, a_row_axis))
        axes_of_b = list(range(b_row_axis - batch_rank, b_row_axis))
        if a.ndim > 1:  # The output has rows.
            axes_of_a.append(a_row_axis)
            axes_of_b.append(-1)
        if b.ndim > 1:  # The output has columns.
            axes_of_a.append(-1)
            axes_of_b.append(0 if self.transposes_b else b.ndim - 1)
        return axes_of_a, axes_of_b

    def _aligned_operands(self, operands: MatmulOperands, rank: int) -> list[_AlignedOperand]:
        """Returns how a, b and any bias and residual line up with an output of this rank."""
        a, b, bias, residual, _ = operands
        axes_of_a, axes_of_b = self._factor_axes(a, b)
        aligned = [_AlignedOperand(_A, a.shape, axes_of_a), _AlignedOperand(_B, b.shape, axes_of_b)]
        for place, addend in (_BIAS, bias), (_RESIDUAL, residual):
            if addend is not None:  # Its last axis lies along the output's last.
                addend_axes = list(range(addend.ndim - rank, addend.ndim))
                aligned.append(_AlignedOperand(place, addend.shape, addend_axes))
        return aligned

    def parts(self, options: Epilogue, operands: MatmulOperands) -> Iterator[Part]:
        """Yields a few tiles of the output, each with the slices of the operands that give it.

        Each lies within one entry of the batch. A new kernel is checked on these tiles.
        """
        a, b, *_ = operands
        shape = self.shape(a.shape, b.shape)
        batch_rank = len(batch_shape(a.shape, b.shape))
        aligned = self._aligned_operands(operands, rank=len(shape))
        output_axes = []
        for axis, size in enumerate(shape):
            width = 1 if axis < batch_rank else TILE
            output_axes.append(OutputAxis(size, width, _axes_along(axis, size, aligned)))
        column_axis = len(shape) - 1
        return parts_along(options, operands, output_axes, across=column_axis)

    def gradients(
        self,
        options: Epilogue,
        operands: MatmulOperands,
        grad: Tensor,
        wanted: Sequence[bool],
        run: RunCall,
    ) -> list[Tensor | None]:
        """Returns a gradient for each operand's place, computed by torch on dequantized values.

        `grad` is the output's, and an operand that `wanted` does not ask for gets None. `run` is
        unused. Only an activation makes the product be computed again, since its input was not
        saved.
        """
        a, b, bias, *_ = operands
        dtype = gradient_dtype([a, b], grad)
        left = values_of(a, dtype)  # The product is left @ right.
        right = values_of(b, dtype)
        if self.transposes_b:
            right = right.mT

        # The steps of the forward pass are undone in reverse: residual, activation, bias, product.
        grad_residual = grad if wanted[_RESIDUAL] else None
        grad = grad.to(dtype)
        if options.activation:
            activation_input = left @ right
            if bias is not None:
                activation_input = activation_input + bias.to(dtype)
            grad = epilogue.through_activation(options.activation, grad, activation_input)
        grad_bias = None
        if bias is not None and wanted[_BIAS]:
            grad_bias = grad.sum_to_size(bias.shape)
        grad_a, grad_b = _product_gradients(left, right, grad, wanted)
        if grad_b is not None and self.transposes_b:
            grad_b = grad_b.mT
        return [grad_a, grad_b, grad_bias, grad_residual, None]  # `out_scale` has none.


class Linear(Matmul):
    name = "linear"
    operand_names = "x", "w", "bias", "residual", "out_scale"
    weight_names = ("w",)
    transposes_b = True


MATMUL = Matmul()
LINEAR = Linear()


def matmul_call(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: object,
    out_scale: Tensor | float | None,
    return_amax: bool,
    strict: bool,
    route: str | None,
    out: Operand | None,
) -> Call:
    """Returns the Call of a `matmul`, which has no `out_scheme` and no residual: both are None."""
    # A plain FP8 input with no `out_scale` defaults to an output of 16 bits or more, not to FP8.
    out_dtype = epilogue.unclipped_dtype(out_dtype, a, b, out_scale)
    options = epilogue.epilogue_of(activation, out_dtype, None, return_amax)
    operands = a, b, bias, None, epilogue.as_scale(out_scale, a)
    return Call(MATMUL, options, operands, route, strict, out)


def linear_call(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: object,
    residual: Tensor | None,
    out_scheme: object,
    out_scale: Tensor | float | None,
    return_amax: bool,
    strict: bool,
    route: str | None,
    out: Operand | None,
) -> Call:
    """Returns the Call of a `linear`."""
    # A plain FP8 input defaults to an output of 16 bits or more, since one in FP8 would saturate.
    # A quantized output has scales, and needs no such default.
    if out_scheme is None:
        out_dtype = epilogue.unclipped_dtype(out_dtype, x, w, out_scale)
    options = epilogue.epilogue_of(activation, out_dtype, out_scheme, return_amax)
    scale = None if out_scale is None else epilogue.as_scale(out_scale, x)
    return Call(LINEAR, options, (x, w, bias, residual, scale), route, strict, out)
