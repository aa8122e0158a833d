"""grouped_linear: each expert of a stack multiplies its own run of rows."""

import itertools
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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
    each_expert,
    expert_ends,
    gradient_dtype,
    is_wide,
    widened,
    zero_unrouted_rows,
)
from dtype_bridge.graphs.ops.parts import TILE, Part, cut, windows
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import Side
from dtype_bridge.graphs.routes.cudnn.lowering.operands import has_zero_point
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products, methods
from dtype_bridge.graphs.routes.cudnn.staging import Staged, staged_operands
from dtype_bridge.graphs.runtime.dispatch import Call, public, register
from dtype_bridge.tensors.kernels.backends import define
from dtype_bridge.tensors.storage import ceil_div
from dtype_bridge.tensors.views import shapes, slicing


def _edges(offsets: Tensor, rows: int) -> Tensor:
    """Returns 0, and then where each expert ends."""
    return functional.pad(expert_ends(offsets, rows), (1, 0))


def _experts_of(offsets: Tensor, rows: int) -> Tensor:
    """Each row's expert. Past the last offset, it is the number of experts."""
    row = torch.arange(rows, dtype=torch.int32, device=offsets.device)
    return torch.searchsorted(expert_ends(offsets, rows), row, right=True)


def _outer_products(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    result = x.new_zeros(len(offsets), grad.shape[1], x.shape[1])
    for expert, start, end in each_expert(offsets, len(x)):
        result[expert] = grad[start:end].mT @ x[start:end]
    return result


# cuDNN has no kernel for the weights' gradient, and tracers cannot follow a loop over the offsets.
_weight_gradient = define(
    "grouped_outer(Tensor grad, Tensor x, Tensor offsets) -> Tensor",
    _outer_products,
    lambda grad, x, offsets: x.new_empty(offsets.shape[0], grad.shape[1], x.shape[1]),
)


def _tiled_places(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Where each expert starts and where each row goes, if each expert starts a 128-row tile."""
    edges = _edges(offsets, rows)
    starts = functional.pad(ceil_div(edges.diff(), 128).cumsum(0, dtype=torch.int32) * 128, (1, 0))  # type: ignore[arg-type, attr-defined]
    row = torch.arange(rows, dtype=torch.int32, device=offsets.device)
    return starts, row + (starts - edges)[torch.searchsorted(edges[1:], row, right=True)]


def _spread_over_tiles(x: Any, places: Tensor, rows: int) -> Any:
    """The rows in between are copies of the first."""
    order = torch.arange(len(places), dtype=places.dtype, device=places.device)
    return slicing.gathered(
        shapes.retiled(x, None), 0, order.new_zeros(rows).index_put_((places,), order)
    )


class GroupedLinear(Operator):
    name = "grouped_linear"
    options = Epilogue
    operands = "x", "w", "offsets", "bias"
    weights = ("w",)

    def outputs(self, options: Epilogue, operands: Operands) -> list[Output]:
        x, w, offsets, bias = operands
        if (x.ndim, w.ndim) != (2, 3) or x.shape[1] != w.shape[2] or not w.shape[0]:
            raise ArgumentError(
                f"x is [rows, in] and w is [experts, out, in], but the shapes are {tuple(x.shape)} "
                f"and {tuple(w.shape)}. Experts stored as [experts, in, out] go in as w.mT."
            )
        if (
            offsets is None
            or offsets.dtype not in (torch.int32, torch.int64)
            or offsets.shape != w.shape[:1]
        ):
            given = offsets is not None and f"{offsets.dtype}{list(offsets.shape)}"
            raise ArgumentError(
                f"offsets says where the rows of each of the {w.shape[0]} experts end, as int32 or "
                f"int64, but is {given or None}."
            )
        if bias is not None and bias.shape != w.shape[:2]:
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}, not {tuple(w.shape[:2])}.")
        found = epilogue.outputs(options, [x, w], {"bias": bias}, None, (x.shape[0], w.shape[1]))
        if found[0].dtype.itemsize == 1:
            raise ArgumentError(
                "The output of grouped_linear is wide. Pass an out_dtype such as bf16."
            )
        return found

    def check_values(self, options: Epilogue, operands: Operands) -> None:
        ends, rows = operands[2].tolist(), operands[0].shape[0]
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if not start <= end <= rows:
                raise ArgumentError(
                    f"offsets must rise from 0 to at most the {rows} rows of x, but expert "
                    f"{expert} starts at {start} and ends at {end}."
                )

    def probe_operand(self, name: str, operands: Operands, device: torch.device) -> Tensor | None:
        if name != "offsets":
            return None
        # Runs of odd lengths, experts with no rows, and a last row with no expert.
        rows, experts = operands[0].shape[0], len(operands[2])
        shares = torch.arange(experts, device="cpu").add(1).mul(7).remainder(3) * (
            torch.arange(experts, device="cpu") % ceil_div(experts, 12) == 0
        )
        shares[-1] += 1
        return (shares.cumsum(0) * (rows - (rows > 4)) // shares.sum()).to(device)

    def parts(self, options: Epilogue, operands: Operands) -> Iterator[Part]:
        """Of up to twelve experts, the last rows. Then those that no expert takes."""
        x, w, offsets, bias = operands
        rows, spans = x.shape[0], list(each_expert(offsets, x.shape[0]))

        def part(expert: int, run: slice, routed: int, columns: slice) -> Part:
            of_expert = {0: slice(expert, expert + 1), 1: columns}
            own_bias = None if bias is None else cut(bias, of_expert)
            pieces = cut(x, {0: run}), cut(w, of_expert), offsets.new_full((1,), routed), own_bias
            return Part(options, pieces, (run, columns))

        sampled = [*spans[: -1 : max(ceil_div(len(spans), 11), 1)], *spans[-1:]]
        column_windows = itertools.cycle(reversed(windows(w.shape[1], TILE)))
        for expert, start, end in sampled:
            run = slice(max(start, end - TILE), end)
            yield part(expert, run, run.stop - run.start, next(column_windows))
        last_end = spans[-1][2] if spans else 0
        if last_end < rows:
            yield part(0, slice(last_end, min(last_end + TILE, rows)), 0, next(column_windows))

    def products(self, options: Epilogue, operands: Operands) -> list[Product]:
        return [Product(*operands[:3])]

    def is_bare(self, options: Epilogue, operands: Operands) -> bool:
        return operands[3] is None and epilogue.is_plain(options, operands[0])

    def _finished(self, options: Epilogue, y: Tensor, operands: Operands) -> list[Operand]:
        x, _, offsets, bias = operands[:4]
        if bias is not None:
            y = y + functional.pad(bias, (0, 0, 0, 1))[_experts_of(offsets, len(y))]
        return epilogue.finished(options, y, x, None)

    def compute(
        self, options: Epilogue, operands: Operands, arithmetic: Arithmetic
    ) -> list[Operand]:
        x, w, offsets, _ = operands
        dtype = epilogue.result_type(options, x, None)[0]
        if self.is_bare(options, operands):
            return [arithmetic.multiply(x, w, offsets, None, dtype)]
        y = arithmetic.multiply(x, w, offsets, None, epilogue.sum_dtype([x, w], dtype))
        return self._finished(options, y, operands)

    def row_operands(self, options: Epilogue, operands: Operands) -> tuple[int, ...]:
        return (0,) if buckets.has_rows(operands[0]) else ()

    def gradients(
        self, options: Epilogue, operands: Operands, grad: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        x, w, offsets, bias = operands
        dtype = gradient_dtype([x, w], grad)
        x, grad = widened(x, dtype), grad.to(dtype)
        w = w.to(dtype) if is_wide(w) else w
        if options.activation:
            grad = epilogue.through_activation(
                options.activation, grad, grouped_linear(x, w, offsets, bias)
            )
        # Eagerly, autograd follows the loop itself, and so can take a second gradient.
        outer = (
            _weight_gradient
            if torch.compiler.is_compiling() or type(grad) is not Tensor or grad.is_meta
            else _outer_products
        )
        return [
            grouped_linear(
                grad, w.mT if getattr(w, "batch_dims", 0) < 2 else widened(w, dtype).mT, offsets
            )
            if wanted[0]
            else None,
            outer(grad, x, offsets) if wanted[1] else None,
            None,
            outer(grad, torch.ones_like(x[:, :1]), offsets)[..., 0] if wanted[3] else None,
        ]

    def _describe(
        self, form: Description, options: Epilogue, samples: Operands, output: Output, fused: bool
    ) -> None:
        x, w, offsets, bias = staged_operands(samples)
        rows, (experts, columns, _) = x.sample.shape[0], w.sample.shape
        places: Staged | None = None
        if form.name == "block_scaled":
            # Whether an expert's scales must start on a tile is not documented. This way they do.
            tiled = form.share(offsets.then(lambda t: _tiled_places(t, rows)), len(samples))
            starts, places = tiled.then(itemgetter(0)), tiled.then(itemgetter(1))
            height = ceil_div(rows, 128) * 128 + 128 * min(experts, rows)
            x = form.share(
                x.then(lambda q, at: _spread_over_tiles(q, at, height), places), len(samples)
            )
        else:
            starts, height = offsets.then(lambda t: _edges(t, rows)), rows
        products = Products(form, (1, height, columns))
        products.starts = form.dense_input("starts", starts, (experts, 1, 1))
        value = products.multiply(
            Side("x", x, -1, None), Side("w", w, -1, (experts,), is_weight=True)
        )
        form.product = None  # How the tiles fill depends on the routing.
        if fused:
            if bias.sample is not None:
                value = form.node(
                    "add",
                    value,
                    products.broadcast("bias", bias.then(lambda t: t[:, None].contiguous())),
                )
            value = epilogue.activated(form, options, value)
        wanted = output._replace(shape=(height, columns))
        final = (options, wanted) if fused else epilogue.bare(list(samples[:2]), wanted)
        epilogue.conclude(form, value, products.output_port(), *final, None)

        def collect(buffers: list[Any], operands: Operands) -> list[Operand]:
            y = buffers[0] if places is None else buffers[0].index_select(0, places.value(operands))
            return [zero_unrouted_rows(y, operands[2].amax(0, keepdim=True))]

        form.then(collect)

    def lower(self, options: Epilogue, samples: Operands, card: int) -> Iterator[Description]:
        x, w = staged_operands(samples)[:2]
        output, factors = self.outputs(options, samples)[0], list(samples[:2])
        sides = Side("x", x, -1, None), [Side("w", w, -1, w.sample.shape[:1], is_weight=True)]

        def lower(fused: bool) -> Iterator[Description]:
            for form in methods(*sides, card):
                if form.name == "block_scaled" and not buckets.has_rows(x.sample):
                    continue
                skipped = form.name == "int8" and any(map(has_zero_point, factors))
                if not (
                    form.cublas_only or skipped or (output.dtype == torch.int32 and form.widening)
                ):
                    self._describe(form, options, samples, output, fused)
                    yield form

        def finish(y: Tensor, operands: Operands) -> list[Operand]:
            return self._finished(options, y, operands)

        return epilogue.forms(options, factors, [samples[3]], None, output, card, lower, finish)


GROUPED_LINEAR = register(GroupedLinear)


@public
def grouped_linear(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    *,
    strict: bool = False,
    route: str | None = None,
) -> Call:
    """activation(x @ w[e]^T + bias[e]) for each expert e, on its own rows of x.

    x is [rows, in], sorted by expert, and w is [experts, out, in]. `offsets[e]` is where the rows
    of expert e end. Rows past the last offset give zeros. The rest is as in `linear`.
    """
    out_dtype = epilogue.unclipped_dtype(out_dtype, x, w, None)
    options = epilogue.epilogue_of(activation, out_dtype, None, False)
    return Call(GROUPED_LINEAR, options, (x, w, offsets, bias), route, strict)
