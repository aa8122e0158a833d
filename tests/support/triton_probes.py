"""Small kernels around the Triton route's device functions, which cannot be launched themselves.

They lie in a module of their own since the interpreter's process imports each kernel by name.
"""

import triton
import triton.language as tl

from dtype_bridge.graphs.routes.triton import arrivals, attention_kernel, ptx


@triton.jit
def arrive(counter, is_last, programs):
    tl.store(is_last + tl.program_id(0), arrivals.is_last(counter, programs).to(tl.int32))


@triton.jit
def tanh(x, y, size: tl.constexpr):
    place = tl.arange(0, size)
    tl.store(y + place, attention_kernel._tanh(tl.load(x + place)))


@triton.jit
def _places(rows: tl.constexpr, columns: tl.constexpr):
    return tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]


@triton.jit
def decode_int4(codes, y, rows: tl.constexpr, row_bytes: tl.constexpr):
    values = ptx.int4_values(tl.load(codes + _places(rows, row_bytes)))
    tl.store(y + _places(rows, 2 * row_bytes), values)


@triton.jit
def decode_e4m3(codes, y, rows: tl.constexpr, row_bytes: tl.constexpr):
    places = _places(rows, row_bytes)
    tl.store(y + places, ptx.e4m3_values(tl.load(codes + places)))


@triton.jit
def decode_fp4(
    codes,
    scales,
    y,
    rows: tl.constexpr,
    row_bytes: tl.constexpr,
    blocks: tl.constexpr,
    is_e8m0: tl.constexpr,
    has_conversions: tl.constexpr,
):
    tile = tl.load(codes + _places(rows, row_bytes))
    block_scales = tl.load(scales + _places(rows, blocks))
    values = ptx.scaled_fp4_values(tile, block_scales, is_e8m0, has_conversions)
    tl.store(y + _places(rows, 2 * row_bytes), values)
