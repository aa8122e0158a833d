"""Kernels of one program that each call one of our Triton functions, for the interpreter."""

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels import triton_codec, triton_measure, triton_rows, triton_scaling


@triton.jit
def _grid(rows: tl.constexpr, columns: tl.constexpr):
    return tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]


@triton.jit
def copy_wide(source, target, count, size: tl.constexpr):
    """Stores `size` values, of which it loads `count`."""
    index = tl.arange(0, size)
    x = triton_codec.load_wide(source + index, index < count)
    triton_codec.store_wide(target + index, x, index >= 0)


@triton.jit
def encode(
    values, zero_point, codes, codec: tl.constexpr, has_nan: tl.constexpr, size: tl.constexpr
):
    index = tl.arange(0, size)
    x = tl.load(values + index)
    if has_nan:
        result = triton_codec.encode(x, tl.load(zero_point), codec)
    else:
        result = triton_codec.encode(x, tl.load(zero_point), codec, False)
    tl.store(codes + index, result)


@triton.jit
def encode_float(values, codes, codec: tl.constexpr, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(codes + index, triton_codec.encode_float(tl.load(values + index), codec))


@triton.jit
def decode(codes, values, codec: tl.constexpr, quickly: tl.constexpr, size: tl.constexpr):
    index = tl.arange(0, size)
    if quickly:
        result = triton_codec.decode_quickly(tl.load(codes + index), codec)
    else:
        result = triton_codec.decode(tl.load(codes + index), codec)
    tl.store(values + index, result)


@triton.jit
def noise(seed, indices, chances, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(chances + index, triton_codec.noise(tl.load(seed), tl.load(indices + index)))


@triton.jit
def round_stochastically(values, chances, rounded, codec: tl.constexpr, size: tl.constexpr):
    index = tl.arange(0, size)
    x = tl.load(values + index)
    tl.store(rounded + index, triton_codec.round_stochastically(x, tl.load(chances + index), codec))


@triton.jit
def largest(values, results, rows: tl.constexpr, columns: tl.constexpr):
    x = tl.load(values + _grid(rows, columns))
    tl.store(results + _grid(rows, 1), triton_codec.largest(x))


@triton.jit
def fused_multiply_add(a, b, c, result):
    tl.store(result, triton_codec.fused_multiply_add(tl.load(a), tl.load(b), tl.load(c)))


@triton.jit
def largest_measured(extremes, results, live_runs, measurers, runs: tl.constexpr):
    run = _grid(runs, 1)
    tl.store(
        results + run, triton_measure.largest_measured(extremes, run, run < live_runs, measurers)
    )


@triton.jit
def divide_many(
    values, scales, quotients, may_overflow: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr
):
    x = tl.load(values + _grid(rows, columns))
    scale = tl.load(scales + _grid(rows, 1))
    tl.store(quotients + _grid(rows, columns), triton_scaling.divide_many(x, scale, may_overflow))


@triton.jit
def codes_and_scales(values, tensor_scale, zero_point, packs, scales, config: tl.constexpr):
    x = tl.load(values + _grid(config.pieces, config.size))
    words, stored = triton_rows.codes_and_scales(
        x, tl.load(tensor_scale), tl.load(zero_point), config
    )
    tl.store(packs + _grid(config.pieces, config.size // config.pack), words)
    tl.store(scales + _grid(config.pieces, 1), stored)
