"""The CPU route: a weight-only product that never holds the weight wide.

For a few rows, a native kernel decodes it in registers. For many, tiles of it are decoded into the
cache, and torch's matmul takes each.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.cards import Target
from dtype_bridge.graphs.operator import Arithmetic, accumulator, each_expert, is_wide, widened
from dtype_bridge.graphs.problem import Problem, spec_of
from dtype_bridge.graphs.routes.route import Kernel, Offer, Widening, computed_with, fusion_of
from dtype_bridge.graphs.routes.stored import stored_matrix
from dtype_bridge.tensors import indexing, views
from dtype_bridge.tensors.kernels import cpu
from dtype_bridge.tensors.kernels.cpu import NUMBERS
from dtype_bridge.tensors.quantized import QuantizedTensor

NAME = "cpu"
_FEW_ROWS = 48  # Up to here, decoding again for every four rows is quicker than torch's matmul.
_TILE_VALUES = 1 << 20
# (x, w, expert, bias, out): writes x @ w^T + bias, where w is a matrix or else its expert is.
Into = Callable[[Tensor, QuantizedTensor, int, Tensor | None, Tensor], None]


def _by_tiles(x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor) -> None:
    w = w._with(_links=None)
    w = w if w.ndim == 2 else indexing.selected(w, 0, expert)
    (count, depth), rows = w.shape, x.reshape(-1, w.shape[1]).float()
    unit = math.lcm(
        max(views.extents_of(w)[0], 1), views.pack_along(w, 0), 128 if w.swizzled else 16
    )
    height, columns = max(_TILE_VALUES // depth // unit, 1) * unit, out.view(-1, count)
    direct = out.dtype == torch.float32 and bias is None
    for start in range(0, count, height):
        tile = indexing.sliced(w, 0, start, min(start + height, count)).dequantize(torch.float32)
        y = torch.mm(rows, tile.mT, out=columns[:, start : start + height] if direct else None)
        if not direct:
            columns[:, start : start + height] = (
                y if bias is None else y.add_(bias[start : start + height])
            )


def _in_registers(w: QuantizedTensor) -> Into | None:
    """None unless the native kernel reads this weight as it is stored."""
    stored = stored_matrix(w)
    if stored is None:
        return None
    element, scale, experts, count, depth, block, *flags = stored
    width = 0 if block[1] >= depth else block[1]
    # Every instruction set has to take it, since tests and benchmarks switch between them.
    if not all(
        extension.multiplies(NUMBERS[element.name], width, s) for s in extension.instruction_sets()
    ):
        return None
    formats = NUMBERS[element.name], NUMBERS[scale.name]
    run = extension.Multiplier(formats, (experts, count, depth), block, *flags).run  # type: ignore[arg-type]

    def into(x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor) -> None:
        zero_point, second, added = w.zero_point, w.global_scale, bias
        run(
            to_dlpack(x.contiguous()), to_dlpack(w.data), to_dlpack(w.scale),
            None if zero_point is None else to_dlpack(zero_point),
            None if second is None else to_dlpack(second),
            None if added is None else to_dlpack(added.contiguous()),
            to_dlpack(out),
            (NUMBERS[x.dtype], 0 if added is None else NUMBERS[added.dtype], NUMBERS[out.dtype]),
            x.numel() // depth, expert, torch.get_num_threads(), cpu.instruction_set,
        )  # fmt: skip

    return into


def _arithmetic(few_rows: int, problem: Problem) -> Arithmetic:
    products = problem.operator.products(problem.options, problem.samples)
    count = products[0].w.shape[-2]
    wide_input, leading = is_wide(products[0].x), products[0].x.shape[:-1]
    fused = {spec_of(w): _in_registers(w) for _, w, _ in products}  # type: ignore[arg-type]
    only = next(iter(fused.values())) if len(fused) == 1 else None
    shape, device = (*leading, count), torch.device("cpu")
    few = math.prod(leading) <= few_rows

    def multiply(x: Any, w: Any, offsets: Any, bias: Any, dtype: torch.dtype) -> Tensor:
        x = x if wide_input else widened(x, torch.float32)
        into = only or fused.get(spec_of(w)) or _by_tiles
        if offsets is None:
            out = torch.empty(size=shape, dtype=dtype, device=device)
            (into if few else _by_tiles)(x, w, 0, bias, out)
            return out
        out = torch.zeros(size=shape, dtype=dtype, device=device)
        for expert, start, end in each_expert(offsets, len(x)):
            (into if end - start <= few_rows else _by_tiles)(
                x[start:end], w, expert, None, out[start:end]
            )
        return out

    return Arithmetic(torch.float32, multiply)


def _can_be_tiled(w: Any) -> bool:
    if not isinstance(w, QuantizedTensor):
        return False
    spans_experts = w.ndim == 3 and (views.pack_along(w, 0) > 1 or (w.scheme.block and w.axis == 0))
    return not spans_experts and views.extents_of(w)[-2] <= 4096


def offers(problem: Problem, target: Target) -> Iterator[Offer]:
    operator, samples = problem.operator, problem.samples
    products = operator.products(problem.options, samples)
    if (
        target.card is not None
        or target.device is None
        or target.device.type != "cpu"
        or not products
    ):
        return
    doubles = torch.float64 in (accumulator(operator.factors(samples)), problem.outputs[0].dtype)
    if not doubles and all(_can_be_tiled(product.w) for product in products):
        # The others are for `autotune`, as the best crossing point depends on the machine.
        limits = {"usual": _FEW_ROWS, "in registers": 2**62, "by tiles": 0}
        kernels = [
            Kernel(name, computed_with(functools.partial(_arithmetic, rows)))
            for name, rows in limits.items()
        ]
        reason = "The weight is decoded as it is multiplied, in float32."
        yield Offer(
            "weight-only",
            Widening.IN_REGISTERS,
            fusion_of(problem),
            reason,
            lambda: iter(kernels),
            is_proven=True,
        )
