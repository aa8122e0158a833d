"""The CPU's kernel for decoding, which reads a quantized cache in place, one tile at a time.

q is [batch, heads, queries, head size]. k and v are [batch, key heads, keys, head size], or with a
block table [pages, key heads, slots, head size]. A row is one query of one of the heads that share
a key head. `problem.samples` has the operands as meta tensors.
"""

import math
import typing
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.ops.attention import AttentionOperands, are_cache_lengths
from dtype_bridge.graphs.ops.operands import Operand, Operands, values_of
from dtype_bridge.graphs.routes.stored_matrix import stored_matrix
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, Kernel, Run, Upcast
from dtype_bridge.tensors.kernels import cpu
from dtype_bridge.tensors.kernels.cpu import NUMBERS
from dtype_bridge.tensors.leaves import leaves_of
from dtype_bridge.tensors.quantized import QuantizedTensor

_CPU = torch.device("cpu")
_MOST_ROWS = 16  # From about here on, torch's attention on a dequantized copy is quicker.
_LARGEST_HEAD = 512
_NARROWEST_BLOCK = 8  # A scale for fewer values of a key would make dequantizing slow.
_SMALLEST_PAGE = 8  # In slots. A tile ends with its page, so smaller pages are slow too.
_SMALLEST_SOFTCAP = torch.finfo(torch.float32).tiny


def _layout_of(cache: Operand) -> extension.CacheLayout | None:
    """Returns the kernel's description of k or v, or None if it cannot read them where they are."""
    stored = stored_matrix(cache)  # Its experts are the heads of all pages, and its rows the slots.
    if stored is None or stored.swizzled or stored.global_scales > 1:
        return None
    head_size = stored.depth
    if head_size % extension.HEAD_SIZE_STEP != 0 or head_size > _LARGEST_HEAD:
        return None
    blocks_span_some_slots = 1 < stored.block_rows < stored.rows
    if blocks_span_some_slots or stored.block_depth < _NARROWEST_BLOCK:
        return None
    return extension.CacheLayout(
        formats=(NUMBERS[stored.element.name], NUMBERS[stored.scale.name]),
        shape=(stored.experts, stored.rows, head_size),
        block=(stored.block_rows, stored.block_depth),
        zero_point=stored.zero_point,
        global_scale=stored.global_scales == 1,
        one_scale=stored.one_scale,
    )


def _prepare(problem: Problem) -> Run:
    """Returns the function that runs the kernel on this problem's operands."""
    q, k, v, _, block_table, _ = typing.cast(AttentionOperands, problem.samples)
    batch, heads, queries, head_size = q.shape
    key_heads = k.shape[1]
    options = problem.options
    output = problem.outputs[0]
    key_layout = _layout_of(k)
    value_layout = _layout_of(v)
    assert key_layout is not None and value_layout is not None
    # To the kernel 0 is no cap, so a real one must not round to that in float32.
    softcap = 0.0 if options.softcap is None else max(options.softcap, _SMALLEST_SOFTCAP)
    kernel = extension.CacheAttention(
        keys=key_layout,
        values=value_layout,
        batch=batch,
        key_heads=key_heads,
        group=heads // key_heads,
        queries=queries,
        pages_per_sequence=1 if block_table is None else block_table.shape[1],
        causal=options.causal or "",
        window=options.window or 0,
        scale=options.scale or head_size**-0.5,
        softcap=softcap,
    )
    # The kernel always takes a block table and sinks. These stand in for those that a call lacks.
    own_pages = torch.arange(batch, device=_CPU)
    weightless_sinks = torch.full((heads,), -math.inf, dtype=torch.float32, device=_CPU)

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        q, k, v, lengths, block_table, sinks = typing.cast(AttentionOperands, operands)
        assert isinstance(k, QuantizedTensor) and isinstance(v, QuantizedTensor)
        assert lengths is not None
        y = torch.empty(size=output.shape, dtype=torch.float32, device=_CPU)
        # A hot path, so the arguments go by position. _C.pyi names them.
        kernel.run(
            values_of(q, torch.float32).contiguous(),
            leaves_of(k),
            leaves_of(v),
            lengths.long().contiguous(),
            own_pages if block_table is None else block_table.long().contiguous(),
            weightless_sinks if sinks is None else sinks.float().contiguous(),
            y,
            torch.get_num_threads(),
            cpu.instruction_set,
        )
        return [values_of(y, output.dtype)]

    return run


def candidates(problem: Problem) -> Iterator[Candidate]:
    """Yields the one candidate, for a few queries on a quantized cache that comes with lengths."""
    q, k, v, lengths, block_table, _ = typing.cast(AttentionOperands, problem.samples)
    if problem.is_empty or not are_cache_lengths(lengths):
        return
    _, heads, queries, _ = q.shape
    _, key_heads, page_size, _ = k.shape
    if block_table is not None and page_size < _SMALLEST_PAGE:
        return
    rows = heads // key_heads * queries
    if rows > _MOST_ROWS or _layout_of(k) is None or _layout_of(v) is None:
        return
    yield Candidate(
        "decoding",
        Upcast.IN_REGISTERS,
        Fusion.WHOLE,
        "The cache is dequantized as it is read, in float32.",
        lambda: iter([Kernel("by heads", _prepare)]),
        is_proven=True,
    )
