"""attention: softmax(q k^T x scale) v, in 16 bits, FP8 or MXFP8.

q, k and v are [batch, heads, sequence, head size]. With `lengths`, k and v are a cache, of which
only each sequence's first keys are valid. With a `block_table`, which lists each sequence's pages,
they are [pages, heads, page size, head size]. The capacity is how many keys a sequence has room
for. The first-use check runs a new kernel once, and compares parts of its result with torch's.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import caches, sdpa
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.epilogue import FP8_OUTPUTS
from dtype_bridge.graphs.ops.operands import (
    Operand,
    check_factors,
    data_of,
    element_of,
    is_high_precision,
    values_of,
)
from dtype_bridge.graphs.ops.operator import Operator, Output
from dtype_bridge.graphs.ops.parts import TILE, Part, cut, windows
from dtype_bridge.graphs.ops.sdpa import BOTTOM_RIGHT
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.layout import layout_of
from dtype_bridge.tensors.pages import capacity_of, check_pages
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.row_buckets import bucket
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.storage import TORCH_DTYPES, WIDE_FLOATS, ceil_div
from dtype_bridge.tensors.views import shapes

# q, k, v, lengths, block_table and sinks.
AttentionOperands = tuple[Operand, Operand, Operand, Tensor | None, Tensor | None, Tensor | None]
_SEQUENCE_AXIS, _HEAD_SIZE_AXIS = 2, 3  # Of [batch, heads, sequence, head size].
_ALIGNMENT = 16  # In bytes. Kernels want their buffers to start at a multiple of it.
_FEWEST_PADDED_KEYS = 128


class AttentionOptions(NamedTuple):
    causal: str | None
    scale: float | None
    out_dtype: str | None
    window: int | None = None
    softcap: float | None = None


class Precision(enum.Enum):
    """The types of q, k and v that some GPU's attention kernels take as they are."""

    HALF = enum.auto()
    FP8 = enum.auto()
    MXFP8 = enum.auto()


def _has_one_fp8_scale(x: Operand, dtype: torch.dtype) -> bool:
    """Returns whether it is in this FP8 dtype, with one scale or none."""
    if isinstance(x, QuantizedTensor):
        return x.scheme == Scheme(dtype) and not x.batch_dims
    return x.dtype == dtype


def _is_mxfp8(x: Operand, axes: tuple[int, ...]) -> bool:
    """Returns whether it is in MXFP8, with its blocks along one of these axes."""
    return isinstance(x, QuantizedTensor) and x.scheme == PRESETS["mxfp8"] and x.axis in axes


def precision_of(q: Operand, k: Operand, v: Operand) -> Precision | None:
    """Returns the kind of attention kernel that takes these operands as they are, if any does.

    All three have to be 16-bit floats, or MXFP8, or of one FP8 dtype with at most one scale each.
    """
    if all(map(is_high_precision, (q, k, v))):
        return Precision.HALF if q.dtype.itemsize == 2 else None
    if (
        _is_mxfp8(q, axes=(_HEAD_SIZE_AXIS,))
        and _is_mxfp8(k, axes=(_HEAD_SIZE_AXIS,))
        and _is_mxfp8(v, axes=(_SEQUENCE_AXIS, _HEAD_SIZE_AXIS))
    ):
        return Precision.MXFP8
    dtype = data_of(q).dtype  # That of its codes, if it is quantized.
    if dtype in FP8_OUTPUTS and all(_has_one_fp8_scale(x, dtype) for x in (q, k, v)):
        return Precision.FP8
    return None


def _output_dtype(options: AttentionOptions, q: Operand) -> torch.dtype:
    """Returns `out_dtype`, or else the dtype of q, or bfloat16 if q is plain FP8 or int8."""
    if options.out_dtype is not None:
        return TORCH_DTYPES[options.out_dtype]
    return q.dtype if q.dtype in WIDE_FLOATS else torch.bfloat16


def _with_dense_strides(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor whose axes of size 1 have the usual strides too.

    `contiguous` leaves such an axis any stride. Viewing the tensor as flat and back resets it.
    """
    return tensor.contiguous().view(-1).view(tensor.shape)


def _padded_to(tensor: Tensor, length: int) -> Tensor:
    """Returns a 4-D tensor dense and aligned, with its axis 2 padded with zeros to `length`."""
    # A meta tensor has no address, so its offset is looked at too.
    is_aligned = tensor.data_ptr() % _ALIGNMENT == 0 and tensor.storage_offset() % _ALIGNMENT == 0
    if tensor.shape[2] == length and tensor.is_contiguous() and is_aligned:
        return _with_dense_strides(tensor)
    padding = 0, 0, 0, length - tensor.shape[2]  # The start and end of the fourth axis come first.
    # 8-bit codes are padded as uint8, since torch has few operators for their own dtypes.
    return shapes.map_as_bytes(
        tensor, lambda data: _with_dense_strides(functional.pad(data, padding))
    )


def _with_sequence_padded(x: Operand, length: int) -> Operand:
    """Returns a dense operand, with zeros added at the end of its sequence.

    The sequence, axis 2, becomes `length` long. A quantized operand's block scales are padded too,
    and come back unswizzled.
    """
    if not isinstance(x, QuantizedTensor):
        return _padded_to(x, length)
    batch, heads, _, head_size = x.shape
    shape = torch.Size([batch, heads, length, head_size])
    x = shapes.with_plain_scales(x)  # Its scales are now unswizzled.
    scale = x.scale
    if x.scheme.block:  # Block scales grow with the sequence.
        scale_shape = layout_of(shape, x.scheme, x.axis).grid  # The number of blocks on each axis.
        scale = _padded_to(scale, scale_shape[_SEQUENCE_AXIS])
    # `_with` copies x with these fields replaced. `data` has its codes.
    return x._with(data=_padded_to(x.data, length), scale=scale, shape=shape)


def are_cache_lengths(lengths: Tensor | None) -> bool:
    """Returns whether there are lengths that a user gave for a KV cache.

    Those are [batch]. The lengths that `Attention.padded` adds to mask its padding have two axes.
    """
    return lengths is not None and lengths.ndim == 1


def _check_sinks(sinks: Tensor | None, heads: int) -> None:
    if sinks is not None and (sinks.dtype not in WIDE_FLOATS or sinks.shape != (heads,)):
        raise ArgumentError(
            f"sinks holds one logit for each of the {heads} heads of q, but is "
            f"{sinks.dtype}{list(sinks.shape)}."
        )


def _one_head_of(
    cache: Operand, sequence: slice, head: slice, block_table: Tensor | None
) -> Tensor:
    """Returns the keys or values of one head of one sequence, as [1, 1, capacity, head size].

    `sequence` and `head` each pick one index. Codes are dequantized, and pages joined in order.
    """
    if block_table is None:
        return cut(cache, {0: sequence, 1: head})
    return caches.unpaged(cache, block_table[sequence], torch.float32)[:, head]


def _has_cpu_values(lengths: Tensor) -> bool:
    """Returns whether it is a real, non-empty CPU tensor, so reading it waits for no device."""
    return lengths.is_cpu and is_eager(lengths) and lengths.numel() > 0


def _with_cache_trimmed(operands: AttentionOperands, causal: str | None) -> AttentionOperands:
    """Cuts a cache on the CPU to its longest sequence, so that the rest costs nothing.

    Returns the operands, with None for the lengths of an unpaged cache if they mask nothing.
    """
    q, k, v, lengths, block_table, sinks = operands
    assert lengths is not None
    key_counts = lengths.tolist()
    # At least one key is kept, even if every sequence is empty.
    longest = min(max(*key_counts, 1), capacity_of(k.shape, block_table))
    if block_table is not None:
        # A paged cache stays whole. Only its table is cut.
        page_size = k.shape[2]
        used_pages = ceil_div(longest, page_size)
        return q, k, v, lengths, block_table[:, :used_pages], sinks
    k, v = caches.first_keys(k, v, longest)
    # A causal mask with more queries than keys may leave the first queries no key. Only the code
    # that takes lengths gives zeros for those, so they are kept in that case.
    is_full = min(key_counts) == k.shape[2]
    all_queries_see_a_key = causal is None or q.shape[2] <= k.shape[2]
    if is_full and all_queries_see_a_key:  # The lengths mask nothing.
        return q, k, v, None, None, sinks
    return q, k, v, lengths, None, sinks


def _shapes_agree(q: Operand, k: Operand, v: Operand, is_paged: bool) -> bool:
    """Returns whether all have four axes, and the same sizes along those that they share."""
    if (q.ndim, k.ndim, v.ndim) != (4, 4, 4):
        return False
    if k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:  # v has a head size of its own.
        return False
    return is_paged or q.shape[0] == k.shape[0]  # A paged cache has pages in place of a batch.


def _mask_for_rows(
    causal: str | None, rows: slice, queries: int, keys: int
) -> tuple[str | None, slice, int]:
    """Returns how to compute the queries at `rows` in a smaller call, with the same result.

    `queries` and `keys` count those of the whole problem. The result is the smaller call's causal
    corner, its rows, which may be fewer than `rows`, and how many of the first keys it takes.
    Under TOP_LEFT, rows 4:8 of 16 queries and keys become BOTTOM_RIGHT on the first 8 keys.
    """
    if causal is None:
        return None, rows, keys
    if causal == BOTTOM_RIGHT:
        # Each query after `rows` sees one more key, which the smaller call leaves out.
        later_queries = queries - rows.stop
        return BOTTOM_RIGHT, rows, keys - later_queries
    # The mask is TOP_LEFT, where query i sees keys 0 to i.
    if rows.stop <= keys:
        return BOTTOM_RIGHT, rows, rows.stop
    # Queries from index `keys - 1` on see every key, so only those are kept, with no mask.
    return None, slice(max(rows.start, keys - 1), rows.stop), keys


class Attention(Operator[AttentionOptions, AttentionOperands]):
    """A user's `lengths` is [batch], and counts the valid keys.

    Where there is none, `padded` makes one of [2, batch] that counts the queries and the keys.
    """

    name = "attention"
    options_type = AttentionOptions
    operand_names = "q", "k", "v", "lengths", "block_table", "sinks"
    weight_names = "k", "v"

    def outputs(self, options: AttentionOptions, operands: AttentionOperands) -> list[Output]:
        """Checks the types and shapes, and returns the one output."""
        q, k, v, _, block_table, sinks = operands
        check_factors([q, k, v])
        given = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        if not _shapes_agree(q, k, v, is_paged=block_table is not None):
            raise ArgumentError(
                "q, k and v are [batch, heads, sequence, head size], with one batch, one head size "
                f"for q and k, and one sequence for k and v, but the shapes are {given}."
            )
        batch, heads, queries, head_size = q.shape
        _, key_heads, _, value_size = v.shape
        are_heads_evenly_grouped = key_heads != 0 and heads % key_heads == 0
        if not are_heads_evenly_grouped or head_size == 0:
            raise ArgumentError(
                f"The heads of q must be a multiple of those of k and v, and not empty: {given}."
            )
        _check_sinks(sinks, heads)
        if block_table is not None:
            page_count, _, page_size, _ = k.shape
            pages_per_sequence = block_table.shape[1]
            if 0 in (pages_per_sequence, page_count, page_size):
                raise ArgumentError(f"A paged cache and its block_table cannot be empty: {given}.")
        if options.causal == BOTTOM_RIGHT and queries > capacity_of(k.shape, block_table):
            raise ArgumentError(f"With more queries than keys, the first would see none: {given}.")
        return [Output((batch, heads, queries, value_size), _output_dtype(options, q))]

    def check_values(self, options: AttentionOptions, operands: AttentionOperands) -> None:
        """Raises ArgumentError if a length, or the number of a page in use, is out of range."""
        _, k, _, lengths, block_table, _ = operands
        if lengths is None:
            return
        capacity = capacity_of(k.shape, block_table)
        counts = lengths.tolist()
        if not all(0 <= count <= capacity for count in counts):
            raise ArgumentError(
                f"lengths are from 0 to the {capacity} keys that the cache has room for, but are "
                f"{counts!r:.80}."
            )
        if block_table is not None:
            page_count, _, page_size, _ = k.shape
            # The table is [batch, pages]. A page is in use if it starts before its sequence's end.
            page_starts = torch.arange(0, capacity, page_size, device="cpu")
            used_pages = block_table[page_starts < lengths[:, None]]
            check_pages(used_pages, page_count)

    def probe_operand(
        self, name: str, operands: AttentionOperands, device: torch.device
    ) -> Tensor | None:
        """Returns the first-use check's value for the operand `name`, or None if it may be random.

        The lengths and the block table have to be valid, and are made irregular to expose faults.
        """
        q, k, _, _, block_table, _ = operands
        if name == "lengths":
            return caches.hard_lengths(q.shape[0], capacity_of(k.shape, block_table)).to(device)
        if name == "block_table" and block_table is not None:
            return caches.hard_block_table(block_table.shape, k.shape[0]).to(device)
        return None

    def fill_unused_with_nan(self, operands: AttentionOperands) -> None:
        """Writes NaN past each sequence's length, to catch a kernel that uses those keys."""
        _, k, v, lengths, block_table, _ = operands
        if lengths is not None:
            caches.fill_unused_with_nan(k, lengths, block_table)
            caches.fill_unused_with_nan(v, lengths, block_table)

    def fixed_sizes(self, operands: AttentionOperands) -> list[tuple[int, ...]]:
        """Returns the number of heads and the head size of each of q, k and v."""
        return [(x.shape[1], x.shape[3]) for x in self.factors(operands)]

    def parts(self, options: AttentionOptions, operands: AttentionOperands) -> Iterator[Part]:
        """Yields three small attention problems, each of which gives a region of the output.

        Each has some queries of one head, with the keys that they see, dequantized and unpaged.
        """
        q, k, v, lengths, block_table, sinks = operands
        batch, heads, queries, _ = q.shape
        heads_per_key_head = heads // k.shape[1]
        capacity = capacity_of(k.shape, block_table)
        # `windows(size, width)` gives three slices of that width: the first, the middle, the last.
        regions = zip(windows(batch, 1), windows(heads, 1), windows(queries, TILE), strict=True)
        for sequence, head, rows in regions:
            valid_keys = capacity
            if lengths is not None:
                valid_keys = min(max(int(lengths[sequence]), 0), capacity)
            # A user's lengths or a window may leave some queries with no key to see. Such a head is
            # computed whole, under its original mask. Any other is cut down to `rows`.
            some_may_see_no_key = valid_keys < queries and (lengths is not None or options.window)
            if some_may_see_no_key:
                causal = options.causal
                rows = slice(0, queries)
                kept_keys = capacity
                part_lengths = None if lengths is None else lengths[sequence]
            else:
                causal, rows, kept_keys = _mask_for_rows(options.causal, rows, queries, valid_keys)
                part_lengths = None  # All the kept keys are valid.

            # `cut` slices by axis and dequantizes. Several query heads may share this key head.
            key_head_index = head.start // heads_per_key_head
            key_head = slice(key_head_index, key_head_index + 1)
            part_q = cut(q, {0: sequence, 1: head, 2: rows})
            part_k = _one_head_of(k, sequence, key_head, block_table)[:, :, :kept_keys]
            part_v = _one_head_of(v, sequence, key_head, block_table)[:, :, :kept_keys]
            part_sinks = None if sinks is None else sinks[head]
            part_operands = part_q, part_k, part_v, part_lengths, None, part_sinks  # Unpaged.
            yield Part(options._replace(causal=causal), part_operands, (sequence, head, rows))

    def depth(self, options: AttentionOptions, operands: AttentionOperands) -> int:
        """Returns 1, since `scale` already keeps sums over the head size near magnitude 1."""
        return 1

    def tolerance(self, options: AttentionOptions, operands: AttentionOperands) -> float:
        """Returns the relative error from a kernel rounding its softmax to the element type of q.

        It is 0 for operands of 16 bits or more, and else two thirds of that type's epsilon.
        """
        if all(map(is_high_precision, self.factors(operands))):
            return 0.0
        q_element = element_of(operands[0])
        return 2 * q_element.eps / 3

    def is_bare(self, options: AttentionOptions, operands: AttentionOperands) -> bool:
        """Returns whether it has no cache, window, softcap or sinks, so is one call of torch's."""
        _, _, _, lengths, _, sinks = operands
        has_cache = are_cache_lengths(lengths)
        return not (has_cache or options.window or options.softcap or sinks is not None)

    def compute(
        self, options: AttentionOptions, operands: AttentionOperands, arithmetic: Arithmetic
    ) -> list[Operand]:
        """Returns the output, from torch's attention on operands that are unpaged and upcast."""
        _, _, _, lengths, _, _ = operands
        if lengths is not None and _has_cpu_values(lengths):  # Keys past the longest are cut off.
            operands = _with_cache_trimmed(operands, options.causal)
        dtype = arithmetic.dtype  # The float type that this back end computes in.
        q, k, v, lengths, block_table, sinks = operands
        if block_table is not None:
            k = caches.unpaged(k, block_table, dtype)
            v = caches.unpaged(v, block_table, dtype)
        q, k, v = (values_of(x, dtype) for x in (q, k, v))
        scale = options.scale or q.shape[3] ** -0.5
        rule = sdpa.ScoreRule(scale, options.causal, options.window, options.softcap, sinks)
        y = sdpa.attend(q, k, v, rule, lengths)
        original_q = operands[0]
        return [values_of(y, _output_dtype(options, original_q)).contiguous()]

    def padded(self, options: AttentionOptions, operands: AttentionOperands) -> AttentionOperands:
        """Rounds both sequences up, since keys grow at each step, and adds lengths to mask them.

        A user's cache, and types that no attention kernel takes, are returned as they are.
        """
        q, k, v, lengths, _, sinks = operands
        if lengths is not None or precision_of(q, k, v) is None:
            return operands
        batch, _, queries, _ = q.shape
        keys = k.shape[2]
        # Row 0 of `lengths` counts the real queries, and row 1 the real keys. Rounding the batch up
        # to four int32 values makes both rows start at a multiple of 16 bytes.
        aligned_batch = ceil_div(batch, 4) * 4
        lengths = torch.empty(2, aligned_batch, dtype=torch.int32, device=q.device)
        lengths[0].fill_(queries)
        lengths[1].fill_(keys)
        # `bucket` rounds up to the next size that a kernel is built for.
        capacity = max(bucket(keys), _FEWEST_PADDED_KEYS)
        padded_q = _with_sequence_padded(q, bucket(queries))
        padded_k = _with_sequence_padded(k, capacity)
        padded_v = _with_sequence_padded(v, capacity)
        return padded_q, padded_k, padded_v, lengths, None, sinks  # There is no block table.

    def trimmed(self, result: Operand, output: Output) -> Operand:
        """Returns a result without the queries that `padded` added."""
        return result[:, :, : output.shape[2]].contiguous()


ATTENTION = Attention()
