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
    """Finds the bits of the largest magnitude in a share of a run of `length` values.

    Each run has `measurers` programs, which take its parts of `size` values in turn. Each program
    has a pair in `extremes`, whose second entry takes its result. If `signed`, the values below
    zero are measured apart, into the first.
    """
    program = tl.program_id(0)
    run = program // measurers
    index = tl.arange(0, size)[None, :]
    values += run.to(tl.int64) * length
    below = tl.zeros((1, 1), tl.int32)
    above = tl.zeros((1, 1), tl.int32)
    first_part = program % measurers
    parts = (length - 1) // size + 1
    for part in range(first_part, parts, measurers):
        start = tl.cast(part, tl.int64) * size
        count = tl.minimum(length - start, size).to(tl.int32)
        x = load_wide(values + start + index, index < count)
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
    """Returns the largest of what the measurers of each run have found.

    `extremes` points to the entry of the first pair that is wanted: the first or the second.
    A run gives 0 where `is_live` is False.
    """
    measurer = tl.arange(0, MOST_MEASURERS)[None, :]
    pointers = extremes + 2 * (run * measurers + measurer)
    found = tl.load(pointers, is_live & (measurer < measurers), other=0)
    return tl.max(found, 1, keep_dims=True)
