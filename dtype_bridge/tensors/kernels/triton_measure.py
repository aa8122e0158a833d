"""The Triton kernel that finds the range of more values than one program can hold."""

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import largest, load_wide

MOST_MEASURERS = tl.constexpr(256)  # The programs that share the search for one range.


@triton.jit(do_not_specialize=["measurers"])
def measure(
    values: tl.tensor,
    extremes: tl.tensor,
    length: tl.tensor,
    measurers: tl.tensor,
    finite_only: tl.constexpr,
    signed: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Finds the largest magnitude of each run of `length` values, in `measurers` partial results.

    The `measurers` programs of a run take its parts of `size` values in turn. Program p writes the
    float32 bits of its largest magnitude to `extremes[2 * p + 1]`. With `signed`, negative values
    are measured apart, into `extremes[2 * p]`, which is otherwise 0. With `finite_only`, NaN and
    infinity count as zero.
    """
    program = tl.program_id(0)
    run = program // measurers
    index = tl.arange(0, size)[None, :]
    values += run.to(tl.int64) * length
    # The largest magnitudes so far, as float32 bits, which is also what `largest` returns.
    below = tl.zeros((1, 1), tl.int32)
    above = tl.zeros((1, 1), tl.int32)
    first_part = program % measurers
    part_count = (length - 1) // size + 1
    for part in range(first_part, part_count, measurers):
        start = tl.cast(part, tl.int64) * size
        live_count = tl.minimum(length - start, size).to(tl.int32)
        x = load_wide(values + start + index, index < live_count)  # As float32, and 0 where masked.
        if finite_only:
            x = tl.where(tl.abs(x) < float("inf"), x, 0.0)
        if signed:
            below = tl.maximum(below, largest(tl.where(x < 0, x, 0.0)))
            x = tl.where(x < 0, 0.0, x)
        above = tl.maximum(above, largest(x))
    tl.store(extremes + 2 * program, tl.max(below))
    tl.store(extremes + 2 * program + 1, tl.max(above))


@triton.jit
def largest_measured(
    extremes: tl.tensor, run: tl.tensor, is_live: tl.tensor, measurers: tl.tensor
) -> tl.tensor:
    """Combines the partial results of `measure`, and returns the bits of each run's maximum.

    `measure` cut the tensor into runs, and each of a run's `measurers` programs wrote a pair to
    `extremes`: the largest magnitude below zero, and the largest of the rest. Pass `extremes` to
    read the first of each pair, or `extremes + 1` for the second. `run` holds the numbers of the
    runs to look up, and a run gives 0 where `is_live` is False.
    """
    measurer = tl.arange(0, MOST_MEASURERS)[None, :]
    pointers = extremes + 2 * (run * measurers + measurer)
    found = tl.load(pointers, is_live & (measurer < measurers), other=0)
    return tl.max(found, 1, keep_dims=True)
