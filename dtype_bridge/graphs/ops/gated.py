"""gated_linear: activation(x gate^T) * (x up^T), the first half of a SwiGLU or GeGLU layer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import buckets, epilogue
from dtype_bridge.graphs.ops.arithmetic import Arithmetic, Product
from dtype_bridge.graphs.ops.epilogue import Epilogue, ProductOperator
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.ops.operator import Call, Output
from dtype_bridge.graphs.ops.parts import TILE, OutputAxis, Part, leading_axes, parts_along

GatedOperands = tuple[Operand, Operand, Operand, Tensor | None]
_X, _GATE, _UP = range(3)  # Places among the operands.


class GatedLinear(ProductOperator[Epilogue, GatedOperands]):
    name = "gated_linear"
    options_type = Epilogue
    operand_names = "x", "gate", "up", "out_scale"
    weight_names = "gate", "up"

    def outputs(self, options: Epilogue, operands: GatedOperands) -> list[Output]:
        """Checks the types and shapes, and returns the one output."""
        x, gate, up, out_scale = operands
        are_like_matrices = gate.ndim == 2 and gate.shape == up.shape
        if not are_like_matrices or not x.ndim or x.shape[-1] != gate.shape[1]:
            raise ArgumentError(
                f"x is [..., in], and gate and up are both [out, in], but the shapes are "
                f"{tuple(x.shape)}, {tuple(gate.shape)} and {tuple(up.shape)}."
            )
        shape = (*x.shape[:-1], gate.shape[0])
        # This checks the dtypes, and gives the shape and type of the result.
        return epilogue.outputs(
            options, [x, gate, up], addends={}, out_scale=out_scale, shape=shape
        )

    def products(self, options: Epilogue, operands: GatedOperands) -> list[Product]:
        x, gate, up, _ = operands
        return [Product(x, gate), Product(x, up)]

    def finish(self, options: Epilogue, sums: Tensor, operands: GatedOperands) -> list[Operand]:
        """Returns the output from the gated product. `sums` has had its activation already."""
        x, _, _, out_scale = operands
        return epilogue.finished(options._replace(activation=None), sums, x, out_scale)

    def compute(
        self, options: Epilogue, operands: GatedOperands, arithmetic: Arithmetic
    ) -> list[Operand]:
        """Returns the output. Both products stay in float32 or wider until they are multiplied."""
        x, gate, up, _ = operands
        dtype = epilogue.sum_dtype([x, gate, up], torch.float32)
        gate_sums = arithmetic.multiply(x, gate, None, None, dtype)  # No offsets, and no bias.
        if options.activation:
            gate_sums = epilogue.ACTIVATIONS[options.activation](gate_sums)
        gated = gate_sums * arithmetic.multiply(x, up, None, None, dtype)
        return self.finish(options, gated, operands)

    def row_operands(self, options: Epilogue, operands: GatedOperands) -> tuple[int, ...]:
        """Returns the indexes of the operands whose rows may be padded: that of x, or none.

        There are none if x or the output is quantized in a way that does not allow added rows.
        """
        x, *_ = operands
        are_rows_apart = buckets.is_matrix_of_rows(x) and epilogue.keeps_rows_apart(options)
        return (_X,) if are_rows_apart else ()

    def parts(self, options: Epilogue, operands: GatedOperands) -> Iterator[Part]:
        """Yields a few tiles of the output, each with the slices of the operands that give it.

        Each lies within one entry of the batch. A new kernel is checked on these tiles.
        """
        x, gate, *_ = operands
        axes = leading_axes(x.shape, places=[_X])  # The batch and the rows, which slice x.
        # The output's columns slice axis 0 of both weights.
        columns = OutputAxis(gate.shape[0], width=TILE, operand_axes={_GATE: 0, _UP: 0})
        return parts_along(options, operands, [*axes, columns], across=len(axes))


GATED_LINEAR = GatedLinear()


def gated_linear_call(
    x: Operand,
    gate: Operand,
    up: Operand,
    activation: str | None,
    out_dtype: object,
    out_scheme: object,
    out_scale: Tensor | float | None,
    strict: bool,
    route: str | None,
    out: Operand | None,
) -> Call:
    """Returns the Call of a `gated_linear`."""
    # A plain FP8 input defaults to an output of 16 bits or more, since one in FP8 would saturate.
    # A quantized output has scales, and needs no such default.
    if out_scheme is None:
        out_dtype = epilogue.unclipped_dtype(out_dtype, x, gate, out_scale)
    options = epilogue.epilogue_of(activation, out_dtype, out_scheme, amax=False)
    operands = x, gate, up, epilogue.as_scale(out_scale, x)
    return Call(GATED_LINEAR, options, operands, route, strict, out)
