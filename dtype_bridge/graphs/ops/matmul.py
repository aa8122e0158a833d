"""matmul and linear: activation(a @ b + bias) + residual."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.graph import Graph, graph
from dtype_bridge.graphs.ops import buckets, epilogue
from dtype_bridge.graphs.ops.epilogue import Epilogue, as_scale, epilogue_of, unclipped_dtype
from dtype_bridge.graphs.ops.operator import (
    Arithmetic,
    Operand,
    Operands,
    Operator,
    Output,
    Product,
    gradient_dtype,
    widened,
)
from dtype_bridge.graphs.ops.parts import TILE, OutputAxis, Part, parts_along
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import Side
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products, methods
from dtype_bridge.graphs.routes.cudnn.staging import Staged, staged_operands
from dtype_bridge.graphs.runtime.dispatch import Call, public, register
from dtype_bridge.tensors.quantized import QuantizedTensor


def batch_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(a), len(b), 2)
    left, right = ((1,) * (rank - len(shape)) + tuple(shape) for shape in (a, b))
    pairs = list(zip(left[:-2], right[:-2], strict=True))
    if any(m != n and m != 1 and n != 1 for m, n in pairs):
        raise ArgumentError(f"The batches of {tuple(a)} and {tuple(b)} do not broadcast.")
    return tuple(n if m == 1 else m for m, n in pairs)


class Matmul(Operator):
    name = "matmul"
    options = Epilogue
    operands: ClassVar[tuple[str, ...]] = ("a", "b", "bias", "residual", "out_scale")
    weights: ClassVar[tuple[str, ...]] = ("b",)
    k_axis = -2  # Of the second operand.

    def shape(self, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
        if self.k_axis == -1 and len(b) != 2:
            raise ArgumentError(f"A linear weight is [out, in], but the shape is {tuple(b)}.")
        right = tuple(b)[::-1] if self.k_axis == -1 else tuple(b)
        if not a or not b or a[-1] != right[-2:][0]:
            hint = " A weight [N, K] enters a matmul as w.mT." * (self.k_axis == -2)
            raise ArgumentError(f"The inner sizes of {tuple(a)} and {tuple(b)} do not match.{hint}")
        return (*batch_shape(a, right), *a[-2:-1], *right[1:][-1:])

    def outputs(self, options: Epilogue, operands: Operands) -> list[Output]:
        a, b, bias, residual, out_scale = operands
        epilogue.check_factors([a, b])
        shape, addends = self.shape(a.shape, b.shape), {"bias": bias, "residual": residual}
        found = epilogue.outputs(options, [a, b], addends, out_scale, shape)
        if bias is not None:
            pairs = zip(bias.shape[::-1], shape[::-1], strict=False)
            if bias.dim() > len(shape) or any(m != n and m != 1 for m, n in pairs):
                raise ArgumentError(f"A bias of shape {tuple(bias.shape)} does not fit {shape}.")
        if residual is not None and tuple(residual.shape) != shape:
            raise ArgumentError(
                f"residual has shape {tuple(residual.shape)}, not the output's {shape}."
            )
        return found

    def _weight(self, b: Operand) -> Operand | None:
        """The second operand as [N, K], if it is one matrix."""
        if b.ndim != 2 or (self.k_axis == -2 and isinstance(b, QuantizedTensor) and b.batch_dims):
            return None
        return b if self.k_axis == -1 else b.mT

    def products(self, options: Epilogue, operands: Operands) -> list[Product]:
        w = self._weight(operands[1])
        if w is None:
            return []
        return [
            Product(operands[0], w, bias=operands[2] if self.is_bare(options, operands) else None)
        ]

    def is_bare(self, options: Epilogue, operands: Operands) -> bool:
        a, b, bias, residual, _ = operands
        takes_bias = bias is None or (b.ndim == 2 and bias.shape == (b.shape[-3 - self.k_axis],))
        return takes_bias and residual is None and epilogue.is_plain(options, a)

    def compute(
        self, options: Epilogue, operands: Operands, arithmetic: Arithmetic
    ) -> list[Operand]:
        a, b, bias, residual, out_scale = operands
        w = self._weight(b)
        if w is not None and residual is None and (bias is None or bias.shape == w.shape[:1]):
            if (
                options is epilogue.NOTHING and a.dtype.itemsize > 1
            ):  # Every converted layer's call.
                return [arithmetic.multiply(a, w, None, bias, a.dtype)]
            if epilogue.is_plain(options, a):
                return [
                    arithmetic.multiply(a, w, None, bias, epilogue.result_type(options, a, None)[0])
                ]
        if w is None:
            y = widened(a, arithmetic.dtype) @ widened(b, arithmetic.dtype)
        else:
            dtype = epilogue.sum_dtype([a, b], epilogue.result_type(options, a, out_scale)[0])
            y = arithmetic.multiply(a, w, None, None, dtype)
        return epilogue.finished(options, y if bias is None else y + bias, a, out_scale, residual)

    def row_operands(self, options: Epilogue, operands: Operands) -> tuple[int, ...]:
        a, b, bias, residual, _ = operands
        spans_rows = bias is not None and (bias.dim() > 2 or math.prod(bias.shape[:-1]) > 1)
        if (
            b.ndim != 2
            or spans_rows
            or not (buckets.has_rows(a) and epilogue.keeps_rows_apart(options))
        ):
            return ()
        return (0,) if residual is None else (0, 3)

    def fixed_sizes(self, operands: Operands) -> list[tuple[int, ...]]:
        is_weight = operands[1].ndim == 2  # In a batched product, both operands change their sizes.
        return super().fixed_sizes(operands) if is_weight else []

    def parts(self, options: Epilogue, operands: Operands) -> Iterator[Part]:
        a, b, *_ = operands
        shape = self.shape(a.shape, b.shape)
        batch_rank = len(batch_shape(a.shape, b.shape))
        # For each operand, its own axis along each axis of the output. A negative one is absent.
        of_a = [axis - batch_rank + a.ndim - 2 for axis in range(batch_rank)]
        of_b = [axis - batch_rank + b.ndim - 2 for axis in range(batch_rank)]
        if a.ndim > 1:
            of_a, of_b = [*of_a, a.ndim - 2], [*of_b, -1]
        if b.ndim > 1:
            of_a, of_b = [*of_a, -1], [*of_b, 0 if self.k_axis == -1 else b.ndim - 1]
        own_axes = {0: of_a, 1: of_b}
        for place in 2, 3:  # The bias and the residual.
            if operands[place] is not None:
                own_axes[place] = list(
                    range(operands[place].ndim - len(shape), operands[place].ndim)
                )
        axes = []
        for number, size in enumerate(shape):
            unbroadcast = {
                place: own[number]
                for place, own in own_axes.items()
                if own[number] >= 0 and operands[place].shape[own[number]] == size
            }
            axes.append(OutputAxis(size, 1 if number < batch_rank else TILE, unbroadcast))
        return parts_along(options, operands, axes, across=len(shape) - 1)

    def gradients(
        self, options: Epilogue, operands: Operands, grad: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Only an activation makes the product be computed again."""
        dtype, bias, of_residual = gradient_dtype(operands[:2], grad), operands[2], grad
        a, b, grad = widened(operands[0], dtype), widened(operands[1], dtype), grad.to(dtype)
        right = b.mT if self.k_axis == -1 else b
        if options.activation:
            before = a @ right if bias is None else a @ right + bias.to(dtype)
            grad = epilogue.through_activation(options.activation, grad, before)
        of_bias = grad.sum_to_size(bias.shape) if wanted[2] else None
        if b.dim() == 1:
            right, grad = b[:, None], grad[..., None]
        left = a
        if right.dim() == 2:
            left, grad = torch.atleast_2d(a).flatten(0, -2), torch.atleast_2d(grad).flatten(0, -2)
        elif a.dim() == 1:
            left, grad = a[None], grad[..., None, :]
        of_a = (grad @ right.mT).sum_to_size(left.shape).reshape(a.shape) if wanted[0] else None
        of_b = (left.mT @ grad).sum_to_size(right.shape) if wanted[1] else None
        if of_b is not None:
            of_b = of_b.mT if self.k_axis == -1 else of_b.reshape(b.shape)
        return [of_a, of_b, of_bias, of_residual if wanted[3] else None, None]

    def sides(
        self, a: Staged, b: Staged, names: Sequence[str] = "ab"
    ) -> tuple[Side, Side, tuple[int, int, int]]:
        """The operands as cuDNN takes them, and the product's batch, M and N."""
        batch = batch_shape(a.sample.shape, b.sample.shape)
        right = Side(names[1], b, -1 if b.sample.ndim == 1 else self.k_axis, batch, is_weight=True)
        left = Side(names[0], a, -1, batch if right.is_batched else None)
        columns = b.sample.shape[-3 - right.k_axis] if b.sample.ndim > 1 else 1
        entries, size = (
            math.prod(left.batch or ()),
            math.prod(self.shape(a.sample.shape, b.sample.shape)),
        )
        return left, right, (entries, size // (entries * columns), columns)

    def lower(self, options: Epilogue, samples: Operands, card: int) -> Iterator[Description]:
        a, b, bias, residual, out_scale = staged_operands(samples)
        left, right, product = self.sides(a, b)
        output = self.outputs(options, samples)[0]
        is_row = (
            bias.sample is not None and bias.sample.shape[-1:] == product[2:] and b.sample.ndim > 1
        )
        is_row = is_row and bias.sample.numel() == product[2]

        def spread(addend: Staged) -> Staged:
            if addend.sample.shape != output.shape:
                addend = addend.then(lambda t: t.expand(output.shape))
            return addend.then(lambda t: t.reshape(product[0], -1, product[2]).contiguous())

        def lower(fused: bool) -> Iterator[Description]:
            for form in methods(left, [right], card):
                if output.dtype == torch.int32 and form.widening:
                    continue
                # cuBLASLt takes a bias for each row only, so this product is posed transposed.
                # It matters only on Hopper: the other cards' own engines also take shape overrides.
                flipped = (
                    fused
                    and is_row
                    and residual.sample is None
                    and output.scheme is None
                    and card // 100 == 9
                )
                products = Products(form, product, flipped)
                value = products.multiply(left, right)
                if not fused:
                    bare = epilogue.bare(list(samples[:2]), output)
                    epilogue.conclude(form, value, products.output_port(), *bare, out_scale)
                    yield form
                    continue
                if bias.sample is not None:
                    flat = is_row or bias.sample.numel() == 1
                    added = (
                        bias.then(lambda t: t.reshape(1, 1, -1).contiguous())
                        if flat
                        else spread(bias)
                    )
                    value = form.node("add", value, products.broadcast("bias", added))
                value = epilogue.activated(form, options, value)
                if residual.sample is not None:
                    value = form.node(
                        "add", value, products.broadcast("residual", spread(residual))
                    )
                epilogue.conclude(form, value, products.output_port(), options, output, out_scale)
                yield form

        def finish(y: Tensor, operands: Operands) -> list[Operand]:
            a, _, bias, residual, out_scale = operands
            return epilogue.finished(
                options, y if bias is None else y + bias, a, out_scale, residual
            )

        return epilogue.forms(
            options, list(samples[:2]), list(samples[2:4]), samples[4], output, card, lower, finish
        )


class Linear(Matmul):
    name = "linear"
    operands = ("x", "w", "bias", "residual", "out_scale")
    weights = ("w",)
    k_axis = -1


MATMUL, LINEAR = register(Matmul), register(Linear)


@public
def matmul(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
    route: str | None = None,
    out: Tensor | QuantizedTensor | None = None,
) -> Call:
    """activation(a @ b + bias), with the shapes of torch.matmul.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". An FP8 `out_dtype` with an `out_scale`
    gives a QuantizedTensor. `return_amax` gives a pair: the output, and its largest magnitude
    before that scale. `strict` refuses to widen operands that the card cannot multiply. `route`
    forces "cudnn", "torch", "triton" or "cpu".
    """
    out_dtype = unclipped_dtype(out_dtype, a, b, out_scale)
    options = epilogue_of(activation, out_dtype, None, return_amax)
    return Call(MATMUL, options, (a, b, bias, None, as_scale(out_scale, a)), route, strict, out)


@public
def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    residual: Tensor | None = None,
    out_scheme: object = None,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
    route: str | None = None,
    out: Tensor | QuantizedTensor | None = None,
) -> Call:
    """activation(x @ w^T + bias) + residual, for a weight [out, in]. The rest is as in `matmul`.

    With `out_scheme` the result is quantized, and laid out for the next product. `out_scale` then
    fixes its tensor-level scale, without which an NVFP4 output cannot be fused.
    """
    if out_scheme is None:
        out_dtype = unclipped_dtype(out_dtype, x, w, out_scale)
    options = epilogue_of(activation, out_dtype, out_scheme, return_amax)
    scale = out_scale if out_scale is None else as_scale(out_scale, x)
    return Call(LINEAR, options, (x, w, bias, residual, scale), route, strict, out)


def matmul_graph(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    out_scale: Tensor | float | None = None,
    return_amax: bool = False,
    strict: bool = False,
    route: str | None = None,
) -> Graph:
    """The graph of this `matmul`. Meta tensors are enough."""
    options: dict[str, Any] = {
        "out_scale": out_scale,
        "return_amax": return_amax,
        "strict": strict,
        "route": route,
    }
    return graph(matmul, a, b, bias, activation, out_dtype, **options)
