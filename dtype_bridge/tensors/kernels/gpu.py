"""Launches the Triton kernels on CUDA tensors.

A block is the values that share a scale. The kernels work on pieces: a piece is a whole block, or a
part of a row if the block is too large for one program. The kernel `measure` then runs first to
find the block's range, which is how far its values reach below and above zero. A pack is the fewest
codes that fill whole bytes, such as four 6-bit codes.

A job describes one call of a kernel. Its rule is "none" for a plain cast, "given" to read the
scales, or else how to find them. A program is one thread block, and holds at most LARGEST_BLOCK
values. A config is the constants that a kernel is compiled for.
"""

import functools
import warnings
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.tensors.kernels import reference, triton_kernels
from dtype_bridge.tensors.kernels.codec import float_bits
from dtype_bridge.tensors.kernels.devices import capability_of
from dtype_bridge.tensors.kernels.failures import NOT_THE_KERNELS_FAULT, cause_of, warn_once
from dtype_bridge.tensors.kernels.job import LARGEST_BLOCK, Buffers, Job
from dtype_bridge.tensors.kernels.reference import spare_steps
from dtype_bridge.tensors.kernels.triton_codec import codec_of, conversion_for
from dtype_bridge.tensors.kernels.triton_kernels import QuantizeConfig
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.kernels.triton_measure import MOST_MEASURERS, measure
from dtype_bridge.tensors.storage import ceil_div, next_power_of_two, pack_size, packed_bytes
from dtype_bridge.tensors.swizzle import padded_grid

_USUAL_PROGRAM_VALUES = 8192  # The values that a program usually takes.
# Each of these would change the last bit: a fused multiply-add, and subnormals flushed to zero.
OPTIONS = {"enable_fp_fusion": False}
if not torch.version.hip:  # AMD's back end lacks this option, and does not flush.
    OPTIONS["enable_reflect_ftz"] = False
# (element, bits, device) -> the PTX that converts to the element there, or "" for none
_conversions: dict[tuple[str, int, torch.device], str] = {}
# (kernel name, config) -> why the kernel could not be built or launched
_failures: dict[tuple[str, Hashable], str] = {}


class _PieceShape(NamedTuple):
    """A part of the tensor that has one scale. Usually it is a whole block."""

    height: int
    width: int
    is_measured: bool = False  # It is a part of a block whose range `measure` has to find.

    @property
    def size(self) -> int:
        """The values that it takes in a program, whose axes are powers of two."""
        return next_power_of_two(self.height) * next_power_of_two(self.width)


class _FirstPass(NamedTuple):
    """A launch of `measure`, and what the kernel that follows it needs to read its results."""

    launch: Launch
    partial_ranges: Tensor  # It is empty until the launch has run.
    programs_per_range: int


def _has_padded_scales(job: Job) -> bool:
    """Returns whether the grid of scales falls short of whole swizzled tiles."""
    grid = ceil_div(job.rows, job.block_rows), ceil_div(job.columns, job.block_columns)
    return padded_grid(*grid) != grid


def _whole_block_piece(job: Job) -> _PieceShape:
    """Returns the shape of a piece that holds one whole block, which may be too large to run.

    Along an axis that the block covers entirely, the piece may reach past the tensor. Its size is
    then rounded up to a power of two, so that similar shapes share one compiled kernel.
    """
    height = min(job.block_rows, job.rows)
    width = min(job.block_columns, job.columns)
    if job.block_columns >= job.columns:
        width = next_power_of_two(max(width, pack_size(job.bits)))  # At least one pack.
    if job.block_rows >= job.rows:
        # Rounding up stops at the rows that fit in one program, but never cuts the block.
        tallest = max(LARGEST_BLOCK // next_power_of_two(width), height)
        height = min(next_power_of_two(job.block_rows), tallest)
    return _PieceShape(height, width)


def _can_measure_blocks(job: Job) -> bool:
    """Returns whether the kernel `measure` can supply the scales of blocks that exceed a program.

    It finds only the range of each run of consecutive values. That is not enough for the rule
    "search", which needs the values themselves. For a global scale, the one pass of `measure` is
    already spent on the whole tensor.
    """
    block_height = min(job.block_rows, job.rows)
    # `measure` takes runs of one length, so each block has to be the same number of whole rows.
    is_contiguous = job.block_columns >= job.columns and job.rows % block_height == 0
    needs_only_range = job.rule != "search" and not job.find_global
    # The kernel looks a block's range up by the index of its scale, which swizzling would move.
    return is_contiguous and needs_only_range and not job.swizzled


def _piece_for(job: Job) -> _PieceShape | None:
    """Returns the piece for a job: a whole block if a program can hold it, or else part of a row.

    None means that the kernel cannot split this job's blocks, so it cannot do the job.
    """
    block = _whole_block_piece(job)
    if block.size <= LARGEST_BLOCK:
        return block
    width = min(block.width, _USUAL_PROGRAM_VALUES)
    if job.rule in ("none", "given"):  # No scale has to be found, so no range is measured.
        # A piece has one scale, so it must not cross from one block into the next.
        parts_stay_in_block = block.width >= job.columns or block.width % _USUAL_PROGRAM_VALUES == 0
        return _PieceShape(1, width) if parts_stay_in_block else None
    return _PieceShape(1, width, is_measured=True) if _can_measure_blocks(job) else None


def _count_pieces(job: Job, height: int, width: int) -> int:
    """Returns how many pieces of this shape cover the job's matrices."""
    return job.batch * ceil_div(job.rows, height) * ceil_div(job.columns, width)


def _is_flat(job: Job, piece: _PieceShape) -> bool:
    """Returns whether the kernel can treat the tensor as one long run of equal blocks.

    For that, a block is one row high, a power of two wide, and divides the rows evenly.
    """
    block_height = min(job.block_rows, job.rows)
    block_width = min(job.block_columns, job.columns)
    # `piece.size` is rounded up to powers of two, so it equals the width only if that is one.
    is_unpadded_run = block_height == 1 and block_width == piece.size
    if not is_unpadded_run:
        return False
    if job.columns % piece.size:  # Each row ends in a short block.
        return False
    if not job.swizzled:
        return True
    # A flat kernel swizzles the batch as one tall matrix. That is right only if no tile of scales,
    # which is 128 rows high, would span two matrices.
    tiles_stay_in_matrix = job.batch == 1 or job.rows % 128 == 0
    most_scales = 2**24  # With the tiles' padding, their indexes have to fit in 32 bits.
    return tiles_stay_in_matrix and _count_pieces(job, piece.height, piece.width) < most_scales


def _can_run(job: Job, piece: _PieceShape) -> bool:
    """Returns whether the kernel can do a job in pieces of this shape."""
    if piece.width % pack_size(job.bits):  # Two pieces must not share a byte.
        return False
    piece_count = _count_pieces(job, piece.height, piece.width)
    # The kernel counts pieces and rows with 32 bits, and the last program may count past the end.
    return max(piece_count, job.rows) < 2**31 - _USUAL_PROGRAM_VALUES


def _should_load_in_runs(job: Job, piece: _PieceShape) -> bool:
    """Returns whether each thread of a flat kernel should load 16 or 32 adjacent values.

    A thread otherwise holds 8. With more, fewer threads share the work on a block's scale. That is
    used for blocks of 16 to 128 values, unless both the codes and the scales take a byte each.
    """
    is_packed = pack_size(job.bits) > 1
    has_float32_scales = FORMATS[job.scale].bits == 32
    return 16 <= piece.size <= 128 and (is_packed or has_float32_scales)


def _pieces_per_program(job: Job, piece: _PieceShape) -> int:
    """Returns how many pieces one program takes."""
    # Rows that are not aligned are loaded one value at a time, with an address for each.
    has_aligned_rows = job.columns % 16 == 0
    values_per_program = _USUAL_PROGRAM_VALUES if has_aligned_rows else _USUAL_PROGRAM_VALUES // 4
    return max(values_per_program // piece.size, 1)


@functools.lru_cache(maxsize=1024)
def config_for(job: Job, dtype: torch.dtype, convert: str) -> QuantizeConfig | None:
    """Returns what a job's kernel is specialised on, or None if it is left to torch operations.

    `dtype` is that of the unquantized values, and `convert` is the PTX of the GPU's own conversion
    to the element, or "" to convert in software.
    """
    piece = _piece_for(job)
    if piece is None or not _can_run(job, piece):
        return None
    element = FORMATS[job.element]
    scale_format = FORMATS[job.scale]
    codes_per_pack = pack_size(job.bits)
    is_flat = _is_flat(job, piece)
    largest_output = min(torch.finfo(dtype).max, FORMATS["float32"].max)
    return QuantizeConfig(
        element=codec_of(element, job.saturate),
        scale=None if scale_format.bits == 32 else codec_of(scale_format),
        rule=job.rule,
        spare=spare_steps(element, job.rule),
        swizzled=job.swizzled,
        pads_scales=job.swizzled and job.rule != "given" and _has_padded_scales(job),
        find_global=job.find_global,
        measured=piece.is_measured,
        flat=is_flat,
        in_runs=is_flat and _should_load_in_runs(job, piece),
        whole_vectors=job.columns % 16 == 0 and piece.width % 16 == 0,
        convert=convert,
        # The global scale is the tensor's largest magnitude over this.
        reach=float(element.max * scale_format.max) if job.find_global else 1.0,
        limit=float_bits(largest_output),  # Dequantized values saturate here.
        bits=job.bits,
        pack=codes_per_pack,
        pack_bytes=packed_bytes(codes_per_pack, job.bits),
        height=piece.height,
        width=piece.width,
        span=next_power_of_two(piece.width),
        size=piece.size,
        pieces=_pieces_per_program(job, piece),
    )


def _first_pass(values: Tensor, job: Job, signed: bool) -> _FirstPass:
    """Prepares the launch that finds the range of each block, or for a global scale the tensor's.

    Several programs share the work on one range. With `signed`, the largest negative and positive
    magnitudes are found separately.
    """
    # A block that is measured always consists of whole rows.
    block_size = min(job.block_rows, job.rows) * job.columns
    values_per_range = values.numel() if job.find_global else block_size
    range_count = values.numel() // values_per_range
    programs_per_range = min(ceil_div(values_per_range, LARGEST_BLOCK), MOST_MEASURERS.value)
    program_count = range_count * programs_per_range
    # Each program writes a pair: how far its values reach below zero, and above it.
    partial_ranges = values.new_empty(2 * program_count, dtype=torch.int32)
    finite_only = job.find_global  # A global scale ignores NaN and infinity.
    values_per_load = LARGEST_BLOCK
    arguments = (
        values,
        partial_ranges,
        values_per_range,
        programs_per_range,
        finite_only,
        signed,
        values_per_load,
    )
    launch = Launch(measure, (program_count,), arguments, {"num_warps": 8, **OPTIONS})
    return _FirstPass(launch, partial_ranges, programs_per_range)


def _kernel_sizes(job: Job, config: QuantizeConfig) -> tuple[int, ...]:
    """Returns the kernels' arguments batch, rows, columns, row_bytes, block_rows, block_columns."""
    row_bytes = packed_bytes(job.columns, job.bits)
    # A block is cut to the tensor's height, but not below that of the compiled kernel's piece.
    block_rows = min(job.block_rows, max(job.rows, config.height))
    block_columns = min(job.block_columns, job.columns)
    return *job.shape, row_bytes, block_rows, block_columns


def launches(name: str, buffers: Buffers, job: Job, convert: str) -> list[Launch]:
    """Returns the launches of the kernel "quantize" or "dequantize", after any measuring one.

    `config_for` must not return None for the job. `convert` is the PTX of the GPU's own conversion
    to the element, or "" to convert in software.
    """
    # The kernels' first arguments are the fields of Buffers, in order.
    values, *other_buffers = buffers.shaped(job)
    config = config_for(job, values.dtype, convert)
    assert config is not None
    if values.dtype == torch.bfloat16:
        values = values.view(torch.int16)  # The kernels convert bfloat16 from its bits.

    # A first pass may have to find the range of each oversized block, or of the whole tensor.
    steps = []
    partial_ranges = None
    programs_per_range = 0
    if config.measured or config.find_global:
        first_pass = _first_pass(values, job, signed=buffers.zero_point is not None)
        steps.append(first_pass.launch)
        partial_ranges = first_pass.partial_ranges
        programs_per_range = first_pass.programs_per_range

    piece_count = _count_pieces(job, config.height, config.width)
    program_count = ceil_div(piece_count, config.pieces)
    sizes = _kernel_sizes(job, config)
    arguments = values, *other_buffers, partial_ranges, programs_per_range, *sizes, config
    options = {"num_warps": 16 if config.rule == "search" else 4, **OPTIONS}
    steps.append(Launch(getattr(triton_kernels, name), (program_count,), arguments, options))
    return steps


def try_launching(name: str, config: Hashable, steps: Iterable[Launch]) -> bool:
    """Runs the launches, and returns whether Triton did the job. A failure gives one warning.

    `name` and `config` identify the kernel. One that has failed is not tried again. Errors that a
    fallback would meet too, such as running out of memory, are raised.
    """
    # Hashing a config takes time, so it is left out until something has failed.
    cause = _failures.get((name, config)) if _failures else None
    if cause is None:
        try:
            for launch in steps:
                launch.run()
            return True
        except NOT_THE_KERNELS_FAULT:
            raise
        except Exception as error:
            cause = cause_of(error)
            _failures[name, config] = cause
    message = f"Triton could not run `{name}`, so torch's slower operations do it: {cause}."
    warn_once(("quantizing", cause), message, RuntimeWarning)
    return False


def _run(name: str, buffers: Buffers, job: Job, convert: str = "") -> None:
    """Runs "quantize" or "dequantize" in Triton, or in torch operations if Triton cannot."""
    config = config_for(job, buffers.values.dtype, convert)
    if config is not None:
        steps = launches(name, buffers, job, convert)
        if try_launching(name, config, steps):
            return
    getattr(reference, name)(buffers, job)


def _matches_reference(convert: str, job: Job, device: torch.device) -> bool:
    """Returns whether the PTX `convert` gives the same codes on `device` as torch operations do.

    It warns if the codes differ, or if the kernel cannot run. Only the job's element and bits are
    used. The inputs are every bfloat16, which includes each tie, and the float32 on either side.
    """
    # A bfloat16 is the top 16 bits of a float32.
    value_bits = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu") << 16
    values = torch.cat([value_bits, value_bits + 1, value_bits - 1]).view(torch.float32)
    count = len(values)
    plain_cast = Job(
        job.element, job.bits, batch=1, rows=1, columns=count, block_rows=1, block_columns=count
    )
    expected = torch.empty(packed_bytes(count, job.bits), dtype=torch.uint8, device="cpu")
    reference.quantize(Buffers(values, expected), plain_cast)
    codes = torch.empty_like(expected, device=device)
    config = config_for(plain_cast, values.dtype, convert)
    steps = launches("quantize", Buffers(values.to(device), codes), plain_cast, convert)
    if not try_launching("quantize", config, steps):
        return False
    if torch.equal(codes.cpu(), expected):
        return True
    message = f"This GPU rounds to {job.element} differently, so it is done in software."
    warnings.warn(message, stacklevel=1)
    return False


def conversion(job: Job, device: torch.device) -> str:
    """Returns the PTX with which the GPU encodes the job's element, or "" to do so in software.

    At its first use, an instruction's codes are compared with the reference's, which waits for the
    GPU. One that differs is never used. The result is also "" for a job that does not saturate, and
    while a CUDA graph is captured before that check.
    """
    key = job.element, job.bits, device
    if key not in _conversions:
        convert = conversion_for(job.element, job.bits, capability_of(device))
        if convert and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return ""  # A CUDA graph cannot wait, so the check is left to a later call.
        if convert and not _matches_reference(convert, job, device):
            convert = ""
        _conversions[key] = convert
    return _conversions[key] if job.saturate else ""  # The instructions always saturate.


def quantize(buffers: Buffers, job: Job) -> None:
    """Writes the codes of `buffers.values`, and the scales unless they are given."""
    _run("quantize", buffers, job, conversion(job, buffers.values.device))


def dequantize(buffers: Buffers, job: Job) -> None:
    """Writes `buffers.values` from the codes and scales."""
    _run("dequantize", buffers, job)
