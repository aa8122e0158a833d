"""The CPU route: a weight-only product that never holds the whole weight dequantized.

For a few rows, a native kernel decodes it in registers. For many, tiles of it are decoded into the
cache, and torch's matmul takes each.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.experts import each_expert
from dtype_bridge.graphs.ops.operands import Operand, accumulator, is_high_precision, values_of
from dtype_bridge.graphs.routes.cpu import integers
from dtype_bridge.graphs.routes.stored_matrix import StoredMatrix, stored_matrix
from dtype_bridge.graphs.runtime.problem import Problem, spec_of
from dtype_bridge.graphs.runtime.route import Candidate, Kernel, Upcast, computed_with, fusion_of
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.kernels import cpu
from dtype_bridge.tensors.kernels.cpu import NUMBERS
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.views import shapes, slicing

NAME = "cpu"
_CPU = torch.device("cpu")
# A kernel's name -> the most rows for which it decodes in registers. Up to 64, decoding again for
# every four rows is usually quicker than torch's matmul. The others are for `autotune`.
_MOST_ROWS_IN_REGISTERS = {"usual": 64, "in registers": 2**62, "by tiles": 0}
_TILE_DEPTH, _TILE_VALUES = 256, 1 << 17  # For each thread. It stays in the second level of cache.
_SLICE_VALUES = 1 << 20  # A weight up to this size is one tile, and takes a single matmul.
# (x, w, expert, bias, out): writes x @ w^T + bias, where w is a matrix or else its expert is.
MultiplyInto = Callable[[Tensor, QuantizedTensor, int, Tensor | None, Tensor], None]


def _by_slices(
    x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor
) -> None:
    """Takes any layout, and dequantizes some rows of the weight at a time."""
    w = w._with(_links=None)
    if w.ndim == 3:
        w = slicing.selected(w, 0, expert)
    columns, depth = w.shape
    inputs, results = x.reshape(-1, depth).float(), out.view(-1, columns)
    block_rows = max(shapes.extents_of(w)[0], 1)
    step = math.lcm(block_rows, shapes.pack_along(w, 0), 128 if w.swizzled else 16)
    height = max(_SLICE_VALUES // depth // step, 1) * step
    for start in range(0, columns, height):
        end = min(start + height, columns)
        y = inputs @ slicing.sliced(w, 0, start, end).dequantize(torch.float32).mT
        results[:, start:end] = y if bias is None else y.add_(bias[start:end])


def _capsules(w: QuantizedTensor) -> list[object]:
    return [None if tensor is None else to_dlpack(tensor) for tensor in tensors_of(w)]


class _NativeProduct:
    """The native kernels, for a weight that they read as it is stored."""

    def __init__(self, stored: StoredMatrix, most_rows_in_registers: int) -> None:
        self.columns, self.depth = stored.rows, stored.depth
        self.kernels = extension.Multiplier(
            (NUMBERS[stored.element.name], NUMBERS[stored.scale.name]),
            (stored.experts, stored.rows, stored.depth),
            (stored.block_rows, stored.block_depth),
            stored.zero_point,
            stored.global_scales,
            stored.one_scale,
            stored.swizzled,
        )
        self.tile_depth = max(_TILE_DEPTH, _partial_block(stored))
        self.most_rows_in_registers = most_rows_in_registers

    def multiply_into(
        self, x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor
    ) -> None:
        rows = x.numel() // self.depth
        if rows > self.most_rows_in_registers:
            multiply = self.by_tiles if self.columns * self.depth > _SLICE_VALUES else _by_slices
            multiply(x, w, expert, bias, out.view(rows, self.columns))
            return
        is_finite = self.kernels.run(
            to_dlpack(x.contiguous()),
            _capsules(w),
            expert,
            None if bias is None else to_dlpack(bias.contiguous()),
            to_dlpack(out),
            (NUMBERS[x.dtype], 0 if bias is None else NUMBERS[bias.dtype], NUMBERS[out.dtype]),
            rows,
            torch.get_num_threads(),
            cpu.instruction_set,
        )
        if not is_finite:  # The kernel scales after its sums, which may overflow on the way.
            _by_slices(x, w, expert, bias, out)

    def by_tiles(
        self, x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor
    ) -> None:
        rows, weight = len(out), _capsules(w)
        threads, instruction_set = torch.get_num_threads(), cpu.instruction_set
        inputs = out.new_empty(rows, self.kernels.stride(), dtype=torch.float32)
        self.kernels.arrange(
            to_dlpack(x.contiguous()), NUMBERS[x.dtype], rows, to_dlpack(inputs), instruction_set
        )
        input_tiles = inputs.split(self.tile_depth, 1)
        height = min(_TILE_VALUES * min(threads, 8) // self.tile_depth, self.columns)
        memory = inputs.new_empty(height * self.tile_depth)
        for start in range(0, self.columns, height):
            end = min(start + height, self.columns)
            sums = inputs.new_empty(rows, end - start)
            for index, input_tile in enumerate(input_tiles):
                depth = input_tile.shape[1]
                tile = memory.as_strided((end - start, depth), (depth, 1))
                region = start, end - start, index * self.tile_depth, depth
                self.kernels.decode(
                    weight, expert, region, to_dlpack(tile), threads, instruction_set
                )
                sums.addmm_(input_tile, tile.mT, beta=1 if index else 0)
            out[:, start:end] = sums if bias is None else sums.add_(bias[start:end])


def _partial_block(stored: StoredMatrix) -> int:
    """Returns the depth of a block, or 0 if one block spans a whole row."""
    return stored.block_depth if stored.block_depth < stored.depth else 0


def _kernel_for(w: Operand, most_rows_in_registers: int) -> MultiplyInto:
    stored = stored_matrix(w)
    if stored is None:
        return _by_slices
    element, block = NUMBERS[stored.element.name], _partial_block(stored)
    # Every instruction set has to take it, since tests and benchmarks switch between them.
    if all(extension.multiplies(element, block, name) for name in extension.instruction_sets()):
        return _NativeProduct(stored, most_rows_in_registers).multiply_into
    return _by_slices


def _arithmetic(most_rows_in_registers: int, problem: Problem) -> Arithmetic:
    kernels = {spec_of(p.w): _kernel_for(p.w, most_rows_in_registers) for p in problem.products}
    only_kernel = next(iter(kernels.values())) if len(kernels) == 1 else None
    first = problem.products[0]
    takes_x_as_it_is = is_high_precision(first.x)
    shape = (*first.x.shape[:-1], first.w.shape[-2])

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if not takes_x_as_it_is:
            x = values_of(x, torch.float32)
        assert isinstance(x, Tensor) and isinstance(w, QuantizedTensor)
        multiply_into = only_kernel or kernels.get(spec_of(w), _by_slices)
        if offsets is None:
            out = torch.empty(size=shape, dtype=dtype, device=_CPU)
            multiply_into(x, w, 0, bias, out)
            return out
        out = torch.zeros(size=shape, dtype=dtype, device=_CPU)
        for expert, start, end in each_expert(offsets, len(x)):
            multiply_into(x[start:end], w, expert, None, out[start:end])
        return out

    return Arithmetic(torch.float32, multiply)


def _can_be_tiled(w: Operand) -> bool:
    if not isinstance(w, QuantizedTensor):
        return False
    runs_along_first_axis = shapes.pack_along(w, 0) > 1 or (w.scheme.block and w.axis == 0)
    spans_experts = w.ndim == 3 and runs_along_first_axis
    return not spans_experts and shapes.extents_of(w)[-2] <= 4096


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    is_cpu = target.gpu is None and target.device is not None and target.device.type == "cpu"
    if not is_cpu or torch.float64 in (accumulator(problem.factors), problem.outputs[0].dtype):
        return
    yield from integers.candidates(problem)
    if not problem.products or not all(_can_be_tiled(product.w) for product in problem.products):
        return
    kernels = [
        Kernel(name, computed_with(functools.partial(_arithmetic, rows)))
        for name, rows in _MOST_ROWS_IN_REGISTERS.items()
    ]
    yield Candidate(
        "weight-only",
        Upcast.IN_REGISTERS,
        fusion_of(problem),
        "The weight is dequantized as it is multiplied, in float32.",
        lambda: iter(kernels),
        is_proven=True,
    )
