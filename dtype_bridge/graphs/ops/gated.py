"""gated_linear: activation(x gate^T) * (x up^T), the first half of a SwiGLU or GeGLU layer."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import buckets, epilogue
from dtype_bridge.graphs.ops.epilogue import Epilogue
from dtype_bridge.graphs.ops.operator import (
    Arithmetic,
    Operand,
    Operands,
    Operator,
    Output,
    Product,
)
from dtype_bridge.graphs.ops.parts import TILE, OutputAxis, Part, parts_along
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import Side
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products, methods
from dtype_bridge.graphs.routes.cudnn.staging import staged_operands
from dtype_bridge.graphs.runtime.dispatch import Call, public, register


class GatedLinear(Operator):
    name = "gated_linear"
    options = Epilogue
    operands = "x", "gate", "up", "out_scale"
    weights = "gate", "up"

    def outputs(self, options: Epilogue, operands: Operands) -> list[Output]:
        x, gate, up, out_scale = operands
        if gate.ndim != 2 or gate.shape != up.shape or not x.ndim or x.shape[-1] != gate.shape[1]:
            raise ArgumentError(
                f"x is [..., in], and gate and up are both [out, in], but the shapes are "
                f"{tuple(x.shape)}, {tuple(gate.shape)} and {tuple(up.shape)}."
            )
        return epilogue.outputs(
            options, [x, gate, up], {}, out_scale, (*x.shape[:-1], gate.shape[0])
        )

    def products(self, options: Epilogue, operands: Operands) -> list[Product]:
        return [Product(operands[0], w) for w in operands[1:3]]

    def _finished(self, options: Epilogue, y: Tensor, operands: Operands) -> list[Operand]:
        return epilogue.finished(options._replace(activation=None), y, operands[0], operands[3])

    def compute(
        self, options: Epilogue, operands: Operands, arithmetic: Arithmetic
    ) -> list[Operand]:
        dtype = epilogue.sum_dtype(list(operands[:3]), torch.float32)
        gate, up = (arithmetic.multiply(operands[0], w, None, None, dtype) for w in operands[1:3])
        gate = epilogue.ACTIVATIONS[options.activation][0](gate) if options.activation else gate
        return self._finished(options, gate * up, operands)

    def row_operands(self, options: Epilogue, operands: Operands) -> tuple[int, ...]:
        return (0,) if buckets.has_rows(operands[0]) and epilogue.keeps_rows_apart(options) else ()

    def parts(self, options: Epilogue, operands: Operands) -> Iterator[Part]:
        x, gate, *_ = operands
        axes = [
            OutputAxis(size, TILE if axis == x.ndim - 2 else 1, {0: axis})
            for axis, size in enumerate(x.shape[:-1])
        ]
        columns = OutputAxis(gate.shape[0], TILE, {1: 0, 2: 0})
        return parts_along(options, operands, [*axes, columns], across=len(axes))

    def lower(self, options: Epilogue, samples: Operands, card: int) -> Iterator[Description]:
        x, gate, up, out_scale = staged_operands(samples)
        left, output = Side("x", x, -1, None), self.outputs(options, samples)[0]
        weights = [
            Side(name, w, -1, (), is_weight=True) for name, w in (("gate", gate), ("up", up))
        ]

        def lower(fused: bool) -> Iterator[Description]:
            for form in methods(left, weights, card):
                if form.cublas_only:  # It takes one product.
                    continue
                products = Products(form, (1, math.prod(output.shape[:-1]), output.shape[-1]))
                first, second = (products.multiply(left, w) for w in weights)
                value = form.node("mul", epilogue.activated(form, options, first), second)
                wanted = (options, output) if fused else epilogue.bare(list(samples[:3]), output)
                epilogue.conclude(form, value, products.output_port(), *wanted, out_scale)
                yield form

        def finish(y: Tensor, operands: Operands) -> list[Operand]:
            return self._finished(options, y, operands)

        return epilogue.forms(
            options, list(samples[:3]), [], samples[3], output, card, lower, finish
        )


GATED_LINEAR = register(GatedLinear)


@public
def gated_linear(
    x: Operand,
    gate: Operand,
    up: Operand,
    activation: str | None = "silu",
    out_dtype: object = None,
    *,
    out_scheme: object = None,
    out_scale: Tensor | float | None = None,
    strict: bool = False,
    route: str | None = None,
    out: Operand | None = None,
) -> Call:
    """activation(x @ gate^T) * (x @ up^T), for weights [out, in]. The rest is as in `linear`."""
    if out_scheme is None:
        out_dtype = epilogue.unclipped_dtype(out_dtype, x, gate, out_scale)
    options = epilogue.epilogue_of(activation, out_dtype, out_scheme, False)
    return Call(
        GATED_LINEAR, options, (x, gate, up, epilogue.as_scale(out_scale, x)), route, strict, out
    )
