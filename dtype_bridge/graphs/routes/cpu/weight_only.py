"""The CPU's weight-only product, which never holds the whole weight dequantized.

For a few rows, a native kernel decodes it in registers. For many, tiles of it are decoded into the
cache, and torch's matmul takes each.

An operand's leaves are its plain tensors: [values], or [codes, scales, ...] if it is quantized.
The depth is the axis that the sums run along. `NUMBERS` maps a dtype or a format's name to the
extension's number for it, where 0 stands for no tensor.

x is [..., depth], and a weight is [columns, depth] or a stack of those, one for each expert. So
the weight's rows are the result's columns.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.experts import each_expert
from dtype_bridge.graphs.ops.operands import Operand, is_high_precision, values_of
from dtype_bridge.graphs.routes.cpu import shortcut
from dtype_bridge.graphs.routes.cpu.shortcut import LeafProduct
from dtype_bridge.graphs.routes.stored_matrix import StoredMatrix, stored_matrix
from dtype_bridge.graphs.runtime.problem import Problem, spec_of
from dtype_bridge.graphs.runtime.route import (
    Candidate,
    Kernel,
    Run,
    Upcast,
    fusion_of,
)
from dtype_bridge.tensors.kernels import cpu
from dtype_bridge.tensors.kernels.cpu import NUMBERS
from dtype_bridge.tensors.kernels.job import Buffers
from dtype_bridge.tensors.leaves import leaves_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.views import shapes, slicing

_CPU = torch.device("cpu")
# A kernel's name -> the most rows for which it decodes in registers. Up to 64, decoding again for
# every four rows is usually quicker than torch's matmul. The others are for `autotune`.
_MOST_ROWS_IN_REGISTERS = {"usual": 64, "in registers": 2**62, "by tiles": 0}
_TILE_DEPTH = 256
_TILE_VALUES = 1 << 17  # For each thread. It stays in the second level of cache.
_MOST_THREADS_ON_A_TILE = 8  # With more, a tile grows no further.
_TALLEST_BLOCK = 4096  # In rows. A slice holds whole blocks, so taller ones would take much memory.
_SLICE_VALUES = 1 << 20  # A weight up to this size is one tile, and takes a single matmul.
# (x, w, expert, bias, out): writes x @ w^T + bias, where w is a matrix or else its expert is.
MultiplyInto = Callable[[Tensor, QuantizedTensor, int, Tensor | None, Tensor], None]


def by_slices(x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor) -> None:
    """Writes x @ w^T + bias for a weight in any layout, dequantizing some rows of it at a time.

    If `w` is a stack of experts, `expert` picks one. The result goes into `out`.
    """
    # `_links` ties a tensor to autograd and to what it is a view of. The slices need neither.
    w = w._with(_links=None)
    if w.ndim == 3:
        w = slicing.selected(w, 0, expert)  # That is w[expert].
    out_features, depth = w.shape
    inputs = x.reshape(-1, depth).float()
    results = out.view(-1, out_features)
    # The extent is -1 if all the rows share a scale, and then they may be cut anywhere.
    block_rows = max(shapes.block_extents_of(w)[0], 1)
    rows_in_whole_bytes = shapes.pack_size_along(w, 0)
    # A slice holds whole blocks, whole bytes, and whole 128-row tiles of swizzled scales.
    # With plain scales, it is a multiple of 16 rows.
    row_multiple = math.lcm(block_rows, rows_in_whole_bytes, 128 if w.swizzled else 16)
    multiples_per_slice = max(_SLICE_VALUES // depth // row_multiple, 1)
    slice_rows = multiples_per_slice * row_multiple
    for start in range(0, out_features, slice_rows):
        end = min(start + slice_rows, out_features)
        # The slice has no name, so it is freed before the next one is made.
        y = inputs @ slicing.sliced(w, 0, start, end).dequantize(torch.float32).mT
        if bias is not None:
            y.add_(bias[start:end])
        results[:, start:end] = y


class _NativeProduct:
    """The native kernels, for a weight that they read as it is stored."""

    def __init__(self, stored: StoredMatrix, most_rows_in_registers: int) -> None:
        self.columns = stored.rows  # Of the result.
        self.depth = stored.depth
        self.kernels = extension.Multiplier(
            (NUMBERS[stored.element.name], NUMBERS[stored.scale.name]),
            (stored.experts, stored.rows, stored.depth),
            (stored.block_rows, stored.block_depth),
            stored.zero_point,
            stored.global_scales,
            stored.one_scale,
            stored.swizzled,
        )
        # A tile is at least one block deep, unless that block is a whole row.
        self.tile_depth = max(_TILE_DEPTH, _block_depth_or_zero(stored))
        self.most_rows_in_registers = most_rows_in_registers

    def multiply_into(
        self, x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor
    ) -> None:
        """Writes x @ w^T + bias into `out`, in the way that suits this many rows.

        Few rows decode the weight in registers. For more, torch multiplies a small weight
        dequantized whole, and a large one tile by tile.
        """
        rows = x.numel() // self.depth
        if rows > self.most_rows_in_registers:
            fits_one_slice = self.columns * self.depth <= _SLICE_VALUES
            multiply = by_slices if fits_one_slice else self.by_tiles
            multiply(x, w, expert, bias, out.view(rows, self.columns))
            return
        is_finite = self.in_registers([x], leaves_of(w), bias, out, expert)
        if not is_finite:  # The sums may only have overflowed before they were scaled.
            by_slices(x, w, expert, bias, out)

    def in_registers(
        self, x: list[Tensor], w: list[Tensor], bias: Tensor | None, out: Tensor, expert: int = 0
    ) -> bool:
        """Writes x @ w^T + bias, and returns whether that is finite.

        `x` and `w` are lists of leaves, of which x has one: its unquantized values.
        The kernel scales after its sums, so they may overflow where the true result does not.
        """
        (values,) = x
        bias_type = 0 if bias is None else NUMBERS[bias.dtype]
        rows = values.numel() // self.depth
        # A hot path, so the arguments go by position. _C.pyi names them.
        return self.kernels.run(
            values.contiguous(),
            w,
            expert,
            None if bias is None else bias.contiguous(),
            out,
            (NUMBERS[values.dtype], bias_type, NUMBERS[out.dtype]),
            rows,
            torch.get_num_threads(),
            cpu.instruction_set,
        )

    def by_tiles(
        self, x: Tensor, w: QuantizedTensor, expert: int, bias: Tensor | None, out: Tensor
    ) -> None:
        """Writes x @ w^T + bias, decoding one tile of the weight at a time for torch's matmul.

        `out` is [rows, columns], and `expert` picks a matrix if `w` is a stack. A tile is
        `tile_height` rows of the weight by `tile_depth` values, and all tiles are decoded into one
        buffer.
        """
        rows = len(out)
        weight_leaves = leaves_of(w)
        threads = torch.get_num_threads()
        instruction_set = cpu.instruction_set

        # The columns of x go in the order in which the kernel decodes those of the weight.
        arranged_depth = self.kernels.stride()  # The length of a row in that order.
        arranged_x = out.new_empty(rows, arranged_depth, dtype=torch.float32)
        self.kernels.arrange(x.contiguous(), NUMBERS[x.dtype], rows, arranged_x, instruction_set)
        input_tiles = arranged_x.split(self.tile_depth, dim=1)

        tile_values = _TILE_VALUES * min(threads, _MOST_THREADS_ON_A_TILE)
        tile_height = min(tile_values // self.tile_depth, self.columns)
        tile_memory = arranged_x.new_empty(tile_height * self.tile_depth)

        # Each band of the weight's rows gives those columns of `out`, summed over its tiles.
        for start in range(0, self.columns, tile_height):
            end = min(start + tile_height, self.columns)
            height = end - start
            sums = arranged_x.new_empty(rows, height)
            for index, input_tile in enumerate(input_tiles):
                depth_start = index * self.tile_depth
                width = input_tile.shape[1]  # The last tile may be narrower.
                weight_tile = tile_memory.as_strided((height, width), (width, 1))
                region_of_weight = start, height, depth_start, width
                self.kernels.decode(
                    weight_leaves, expert, region_of_weight, weight_tile, threads, instruction_set
                )
                # The first tile overwrites the sums, and the others add to them.
                sums.addmm_(input_tile, weight_tile.mT, beta=0 if index == 0 else 1)
            if bias is not None:
                sums.add_(bias[start:end])
            out[:, start:end] = sums


def _block_depth_or_zero(stored: StoredMatrix) -> int:
    """Returns the depth of a block, or 0 if one block spans a whole row."""
    return stored.block_depth if stored.block_depth < stored.depth else 0


def _native_product(w: Operand, most_rows_in_registers: int) -> _NativeProduct | None:
    """Returns the native kernels for a weight, or None if they cannot read or decode it."""
    stored = stored_matrix(w)
    if stored is None:
        return None
    element_number = NUMBERS[stored.element.name]
    block_depth = _block_depth_or_zero(stored)
    # `multiplies` says whether there is a kernel for this element type and block. Every instruction
    # set has to have one, since tests and benchmarks switch between them.
    if all(
        extension.multiplies(element_number, block_depth, instructions)
        for instructions in extension.instruction_sets()
    ):
        return _NativeProduct(stored, most_rows_in_registers)
    return None


def _kernel_for(w: Operand, most_rows_in_registers: int) -> MultiplyInto:
    """Returns the native product if it takes the weight, and else the one that takes any."""
    native = _native_product(w, most_rows_in_registers)
    return by_slices if native is None else native.multiply_into


def _after_dequantizing(x: QuantizedTensor, multiply: LeafProduct) -> LeafProduct | None:
    """Returns a product that dequantizes inputs like `x` to float32, and then calls `multiply`.

    It returns None if the leaves of such inputs cannot be read in place.
    """
    # The layout says how the blocks lie among the axes. With `batch_dims`, x is a batch whose
    # entries were each quantized alone.
    layout = x._layout()
    shape = x.shape
    scheme = x.scheme
    needs_reordering = not layout.is_plain  # The kernel wants the quantized axes last.
    is_contiguous = all(leaf.is_contiguous() for leaf in leaves_of(x))
    if needs_reordering or x.batch_dims or not is_contiguous:
        return None
    # The job describes the blocks to the kernel. Their scales are given, so it finds none.
    job = layout.job(scheme, rule="given", find_global=False, swizzled=x.swizzled)

    def product(
        x_leaves: list[Tensor], w_leaves: list[Tensor], bias: Tensor | None, out: Tensor
    ) -> bool:
        values = torch.empty(size=shape, dtype=torch.float32, device=_CPU)
        codes = x_leaves[0]
        scales = x_leaves[1]
        # Any third leaf is a zero point or a global scale.
        zero_point = x_leaves[2] if scheme.zero_point else None
        global_scale = x_leaves[2] if scheme.global_scale else None
        cpu.dequantize(Buffers(values, codes, scales, zero_point, global_scale), job)
        return multiply([values], w_leaves, bias, out)

    return product


def _leaf_product(most_rows_in_registers: int, x: Operand, w: Operand) -> LeafProduct | None:
    """Returns the function by which the shortcut multiplies, which decodes `w` in registers.

    It takes the leaves of operands like `x` and `w`. The result is None if x has too many rows for
    that kernel, or if the kernel cannot read an operand.
    """
    native = _native_product(w, most_rows_in_registers)
    if native is None:
        return None
    rows = math.prod(x.shape[:-1])
    if rows > most_rows_in_registers:
        return None
    if isinstance(x, QuantizedTensor):
        return _after_dequantizing(x, native.in_registers)
    # A plain x may also be FP8 or int8, which the kernel does not read.
    return native.in_registers if is_high_precision(x) else None


def _prepare(most_rows_in_registers: int, problem: Problem) -> Run:
    """Returns the run of the kernel that decodes in registers for up to this many rows."""
    arithmetic_for = functools.partial(_arithmetic, most_rows_in_registers)
    product_for = functools.partial(_leaf_product, most_rows_in_registers)
    return shortcut.prepared(arithmetic_for, product_for, problem)


def _arithmetic(most_rows_in_registers: int, problem: Problem) -> Arithmetic:
    """Returns the arithmetic that multiplies in float32, dequantizing the weight as it goes.

    A gated layer's two weights may differ in scheme, so there is a kernel for each weight's spec.
    """
    kernels = {spec_of(p.w): _kernel_for(p.w, most_rows_in_registers) for p in problem.products}
    # With one kernel, a call need not find the weight's spec to look it up.
    only_kernel = next(iter(kernels.values())) if len(kernels) == 1 else None
    first_product = problem.products[0]
    takes_x_as_it_is = is_high_precision(first_product.x)
    out_shape = (*first_product.x.shape[:-1], first_product.w.shape[-2])

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Returns x @ w^T + bias, or with `offsets` each expert's product with its rows.

        Experts get no bias here, so their calls pass None for it.
        """
        # A quantized or plain FP8 input is dequantized whole.
        if not takes_x_as_it_is:
            x = values_of(x, torch.float32)
        assert isinstance(x, Tensor) and isinstance(w, QuantizedTensor)
        multiply_into = only_kernel or kernels.get(spec_of(w), by_slices)
        if offsets is None:
            out = torch.empty(size=out_shape, dtype=dtype, device=_CPU)
            multiply_into(x, w, 0, bias, out)  # A single matrix counts as expert 0.
            return out
        # Rows that belong to no expert stay zero.
        out = torch.zeros(size=out_shape, dtype=dtype, device=_CPU)
        for expert, start, end in each_expert(offsets, len(x)):
            multiply_into(x[start:end], w, expert, None, out[start:end])
        return out

    return Arithmetic(torch.float32, multiply)


def _can_be_tiled(w: Operand) -> bool:
    """Returns whether it is a quantized weight of which a few rows can be dequantized alone.

    That rules out a stack whose packed bytes or blocks mix experts, and very tall blocks.
    """
    if not isinstance(w, QuantizedTensor):
        return False
    is_packed_along_first_axis = shapes.pack_size_along(w, 0) > 1
    has_blocks_along_first_axis = w.scheme.block and w.axis == 0
    runs_along_first_axis = is_packed_along_first_axis or has_blocks_along_first_axis
    spans_experts = w.ndim == 3 and runs_along_first_axis  # A stack is [experts, columns, depth].
    if spans_experts:
        return False
    # How many of the weight's rows share a scale. -1 is all, and allows a cut anywhere.
    block_rows = shapes.block_extents_of(w)[-2]
    return block_rows <= _TALLEST_BLOCK


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Yields the one candidate, whose kernels differ in how many rows they take in registers."""
    if not all(_can_be_tiled(product.w) for product in problem.products):
        return
    kernels = [
        Kernel(name, functools.partial(_prepare, rows))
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
