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
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.operator import Arithmetic, accumulator, each_expert, is_wide, widened
from dtype_bridge.graphs.routes.stored_matrix import StoredMatrix, stored_matrix
from dtype_bridge.graphs.runtime.problem import Problem, spec_of
from dtype_bridge.graphs.runtime.route import Kernel, Offer, Widening, computed_with, fusion_of
from dtype_bridge.tensors.kernels import cpu
from dtype_bridge.tensors.kernels.cpu import NUMBERS
from dtype_bridge.tensors.quantized import QuantizedTensor, tensors_of
from dtype_bridge.tensors.views import shapes, slicing

NAME = "cpu"
_FEW_ROWS = 64  # Up to here, decoding again for every four rows is quicker than torch's matmul.
_TILE_DEPTH, _TILE_VALUES = 256, 1 << 17  # For each thread. It stays in the second level of cache.
_SLICE_VALUES = 1 << 20  # A weight up to this size is one tile, and takes a single matmul.
# (x, w, expert, bias, out): writes x @ w^T + bias, where w is a matrix or else its expert is.
Into = Callable[[Tensor, QuantizedTensor, int, Tensor | None, Tensor], None]


def _by_slices(
    x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor
) -> None:
    """For any layout: some rows of the weight are dequantized at a time."""
    w = w._with(_links=None)
    w = w if w.ndim == 2 else slicing.selected(w, 0, expert)
    (count, depth), rows = w.shape, x.reshape(-1, w.shape[1]).float()
    whole = max(shapes.extents_of(w)[0], 1), shapes.pack_along(w, 0), 128 if w.swizzled else 16
    height = max(_SLICE_VALUES // depth // math.lcm(*whole), 1) * math.lcm(*whole)
    for start in range(0, count, height):
        end = min(start + height, count)
        y = rows @ slicing.sliced(w, 0, start, end).dequantize(torch.float32).mT
        out.view(-1, count)[:, start:end] = y if bias is None else y.add_(bias[start:end])


def _capsules(w: QuantizedTensor) -> list[object]:
    return [None if tensor is None else to_dlpack(tensor) for tensor in tensors_of(w)]


class _Native:
    """The native kernels, for a weight that they read as it is stored."""

    def __init__(self, stored: StoredMatrix, few_rows: int) -> None:
        element, scale, _, self.count, self.depth, block, *flags = stored
        formats, shape = (NUMBERS[element.name], NUMBERS[scale.name]), stored[2:5]
        self.kernels = extension.Multiplier(formats, shape, block, *flags)  # type: ignore[arg-type]
        self.tile_depth = max(_TILE_DEPTH, block[1] if block[1] < self.depth else 0)
        self.few_rows = few_rows

    def into(
        self, x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor
    ) -> None:
        rows = x.numel() // self.depth
        if rows > self.few_rows:
            multiply = self.by_tiles if self.count * self.depth > _SLICE_VALUES else _by_slices
            return multiply(x, w, expert, bias, out.view(rows, self.count))
        added = None if bias is None else to_dlpack(bias.contiguous())
        types = NUMBERS[x.dtype], 0 if bias is None else NUMBERS[bias.dtype], NUMBERS[out.dtype]
        tensors = to_dlpack(x.contiguous()), _capsules(w), expert, added, to_dlpack(out)
        threads = torch.get_num_threads()
        if not self.kernels.run(*tensors, types, rows, threads, cpu.instruction_set):
            # The kernel scales after its sums, which may overflow where the result does not.
            _by_slices(x, w, expert, bias, out)
        return None

    def by_tiles(
        self, x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor
    ) -> None:
        rows, stride, weight = len(out), self.kernels.stride(), _capsules(w)
        threads, instruction_set = torch.get_num_threads(), cpu.instruction_set
        arranged = out.new_empty(rows, stride, dtype=torch.float32)
        given = to_dlpack(x.contiguous()), NUMBERS[x.dtype], rows
        self.kernels.arrange(*given, to_dlpack(arranged), instruction_set)
        parts = arranged.split(self.tile_depth, 1)
        height = min(_TILE_VALUES * min(threads, 8) // self.tile_depth, self.count)
        room = arranged.new_empty(height * self.tile_depth)
        for start in range(0, self.count, height):
            count = min(height, self.count - start)
            sums = arranged.new_empty(rows, count)
            for index, part in enumerate(parts):
                place = start, count, index * self.tile_depth, part.shape[1]
                tile = room.as_strided((count, place[3]), (place[3], 1))
                self.kernels.decode(
                    weight, expert, place, to_dlpack(tile), threads, instruction_set
                )
                sums.addmm_(part, tile.mT, beta=index > 0)
            out[:, start : start + count] = (
                sums if bias is None else sums.add_(bias[start : start + count])
            )


def _kernel_for(w: Any, few_rows: int) -> Into:
    stored = stored_matrix(w)
    if stored is None:
        return _by_slices
    element, width = (
        NUMBERS[stored.element.name],
        stored.block[1] * (stored.block[1] < stored.depth),
    )
    # Every instruction set has to take it, since tests and benchmarks switch between them.
    taken = all(extension.multiplies(element, width, name) for name in extension.instruction_sets())
    return _Native(stored, few_rows).into if taken else _by_slices


def _arithmetic(few_rows: int, problem: Problem) -> Arithmetic:
    products = problem.operator.products(problem.options, problem.samples)
    kernels = {spec_of(product.w): _kernel_for(product.w, few_rows) for product in products}
    only = next(iter(kernels.values())) if len(kernels) == 1 else None
    x, w = products[0].x, products[0].w
    wide_input, shape, device = is_wide(x), (*x.shape[:-1], w.shape[-2]), torch.device("cpu")

    def multiply(x: Any, w: Any, offsets: Any, bias: Any, dtype: torch.dtype) -> Tensor:
        x = x if wide_input else widened(x, torch.float32)
        into = only or kernels.get(spec_of(w), _by_slices)
        if offsets is None:
            out = torch.empty(size=shape, dtype=dtype, device=device)
            into(x, w, 0, bias, out)
            return out
        out = torch.zeros(size=shape, dtype=dtype, device=device)
        for expert, start, end in each_expert(offsets, len(x)):
            into(x[start:end], w, expert, None, out[start:end])
        return out

    return Arithmetic(torch.float32, multiply)


def _can_be_tiled(w: Any) -> bool:
    if not isinstance(w, QuantizedTensor):
        return False
    spans_experts = w.ndim == 3 and (
        shapes.pack_along(w, 0) > 1 or (w.scheme.block and w.axis == 0)
    )
    return not spans_experts and shapes.extents_of(w)[-2] <= 4096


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
