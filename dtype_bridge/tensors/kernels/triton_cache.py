"""Quantizes new keys or values into a cache. Each program takes one head of one token."""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import decode
from dtype_bridge.tensors.kernels.triton_kernels import QuantizeConfig
from dtype_bridge.tensors.kernels.triton_rows import codes_and_scales


class WriteConfig(NamedTuple):
    """All that the kernel is specialised on."""

    heads: int
    size: int  # The values in a head.
    span: int  # A power of two that is not below the size.
    quantizing: QuantizeConfig | None  # None for a cache of 16 bits or more.


@triton.jit
def _store_quantized(
    row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    tensor_zero_point: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Quantizes `row`, which is one head of one token, and stores its codes and block scales.

    `codes` and `scales` point to this head's place in the cache. `scales` is None if the scheme has
    no blocks. `tensor_scale` and `tensor_zero_point` point to values that were fixed beforehand,
    and None stands for 1 and 0.
    """
    quantizing: tl.constexpr = config.quantizing
    element_codec: tl.constexpr = quantizing.element
    scale = tl.full((), 1.0, tl.float32)
    zero_point = tl.full((), 0.0, tl.float32)
    if tensor_scale is not None:
        scale = tl.load(tensor_scale)
    if tensor_zero_point is not None:
        zero_point = decode(tl.load(tensor_zero_point).to(tl.int32), element_codec)
    # The padded head is `quantizing.pieces` blocks of `quantizing.size` values. The codes come back
    # in packs, the fewest that fill whole bytes. Each is one word, with `quantizing.pack` codes in
    # its low `quantizing.pack_bytes` bytes.
    blocks = tl.reshape(row.to(tl.float32), (quantizing.pieces, quantizing.size))
    packs, block_scales = codes_and_scales(blocks, scale, zero_point, quantizing)

    # The packs are stored byte by byte, except for those that hold only padding.
    block_index = tl.arange(0, quantizing.pieces)[:, None]
    packs_in_block: tl.constexpr = quantizing.size // quantizing.pack
    pack_index = block_index * packs_in_block + tl.arange(0, packs_in_block)[None, :]
    is_inside = pack_index * quantizing.pack < config.size  # `config.size` is that of the head.
    for byte in tl.static_range(tl.constexpr(quantizing.pack_bytes)):
        byte_offset = pack_index * quantizing.pack_bytes + byte
        tl.store(codes + byte_offset, (packs >> (8 * byte)).to(tl.uint8), is_inside)
    if scales is not None:
        tl.store(scales + block_index, block_scales, block_index * quantizing.size < config.size)


@triton.jit(do_not_specialize=["tokens", "capacity", "page_count", "page_size"])
def write_rows(
    values: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tensor_scale: tl.tensor,
    tensor_zero_point: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    page_size: tl.tensor,
    values_entry_stride: tl.tensor,
    values_head_stride: tl.tensor,
    values_token_stride: tl.tensor,
    codes_page_stride: tl.tensor,
    codes_head_stride: tl.tensor,
    codes_slot_stride: tl.tensor,
    scales_page_stride: tl.tensor,
    scales_head_stride: tl.tensor,
    scales_slot_stride: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Stores one head of one token in its slot, unless that lies outside the cache.

    `values` is the new keys or values, with `tokens` of them for each entry, which is one sequence
    of the batch. `positions` has each entry's first new position, and `capacity` is how many
    positions an entry has.

    The cache is `codes` and any block `scales`, in `page_count` pages of `page_size` slots. A slot
    holds one token. `block_table` lists each entry's pages, and without it entry i uses page i.
    `tensor_scale` and `tensor_zero_point` were fixed beforehand, or are None.

    If there are no block `scales`, the three `scales_` strides are those of `tensor_scale`.
    """
    program = tl.program_id(0).to(tl.int64)
    head = program % config.heads
    token = program // config.heads % tokens
    entry = program // config.heads // tokens
    first_position = tl.load(positions + entry).to(tl.int64)
    # The token is subtracted here, since adding it to a huge position would overflow.
    if (first_position >= 0) & (first_position < capacity - token):
        position = first_position + token
        page = entry
        slot = position % page_size
        if block_table is not None:
            entry_pages = block_table + entry * (capacity // page_size)
            page = tl.load(entry_pages + position // page_size).to(tl.int64)
        if (page >= 0) & (page < page_count):
            column = tl.arange(0, config.span)  # The head's size, padded to a power of two.
            source = (
                values
                + entry * values_entry_stride
                + head * values_head_stride
                + token * values_token_stride
            )
            row = tl.load(source + column, column < config.size, other=0)
            target = (
                codes
                + page * codes_page_stride
                + head * codes_head_stride
                + slot * codes_slot_stride
            )
            scale_offset = (
                page * scales_page_stride + head * scales_head_stride + slot * scales_slot_stride
            )
            if config.quantizing is None:  # The cache is not quantized.
                tl.store(target + column, row.to(codes.dtype.element_ty), column < config.size)
            elif scales is not None:  # Block scales are found here, and have no zero point.
                _store_quantized(row, target, scales + scale_offset, tensor_scale, None, config)
            elif tensor_scale is not None:  # The scale was fixed beforehand.
                head_scale = tensor_scale + scale_offset
                _store_quantized(row, target, None, head_scale, tensor_zero_point, config)
            else:  # A plain cast, with no scales and no zero point.
                _store_quantized(row, target, None, None, None, config)
