"""Launches the Triton kernels on CUDA tensors."""

import functools
import warnings
from collections.abc import Hashable, Iterable

import torch

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.tensors.kernels import reference, triton_kernels
from dtype_bridge.tensors.kernels.codec import float_bits
from dtype_bridge.tensors.kernels.devices import capability_of
from dtype_bridge.tensors.kernels.failures import NOT_THE_KERNELS_FAULT, cause_of, warn_once
from dtype_bridge.tensors.kernels.job import LARGEST_BLOCK, Buffers, Job
from dtype_bridge.tensors.kernels.reference import spare_steps
from dtype_bridge.tensors.kernels.triton_codec import codec_of, conversion_for
from dtype_bridge.tensors.kernels.triton_kernels import MOST_MEASURERS, QuantizeConfig
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.storage import ceil_div, next_power_of_two, pack_size, packed_bytes
from dtype_bridge.tensors.swizzle import padded_grid

_TILE = 8192  # The values that a program usually takes.
# Each of these would change the last bit: a fused multiply-add, and subnormals flushed to zero.
OPTIONS = {"enable_fp_fusion": False}
if not torch.version.hip:  # AMD's back end lacks this option, and does not flush.
    OPTIONS["enable_reflect_ftz"] = False
# (element, bits, device) -> the PTX that converts to the element there, or "" for none
_conversions: dict[tuple[str, int, torch.device], str] = {}
# (kernel name, config) -> why the kernel could not be built or launched
_failures: dict[tuple[str, Hashable], str] = {}


def _has_padding(job: Job) -> bool:
    grid = ceil_div(job.rows, job.block_rows), ceil_div(job.columns, job.block_columns)
    return padded_grid(*grid) != grid


@functools.lru_cache(maxsize=1024)
def config_for(job: Job, dtype: torch.dtype, convert: str) -> QuantizeConfig | None:
    """Returns what a job's kernel is specialised on, or None if it is left to torch operations."""
    batch, rows, columns = job.shape
    element, scale = FORMATS[job.element], FORMATS[job.scale]
    pack = pack_size(job.bits)
    block_height, block_width = min(job.block_rows, rows), min(job.block_columns, columns)

    # A piece is a part of the tensor that has one scale. Usually it is a whole block.
    height, width = block_height, block_width
    if block_width == columns:  # Any wider piece will do, and fewer widths mean fewer kernels.
        width = next_power_of_two(max(width, pack))
    if job.block_rows >= rows:  # And so will any taller one.
        tallest = max(LARGEST_BLOCK // next_power_of_two(width), height)
        height = min(next_power_of_two(job.block_rows), tallest)

    # A block that is too large is split, if its scale is given or `measure` can find its range.
    measured = False
    if next_power_of_two(height) * next_power_of_two(width) > LARGEST_BLOCK:
        if job.rule in ("none", "given"):
            can_split = width >= columns or width % _TILE == 0
        else:
            is_contiguous = block_width == columns and rows % block_height == 0
            measured = is_contiguous and job.rule != "search" and not job.find_global
            can_split = measured
        if can_split:
            height, width = 1, min(width, _TILE)

    size = next_power_of_two(height) * next_power_of_two(width)
    pieces = batch * ceil_div(rows, height) * ceil_div(columns, width)
    if size > LARGEST_BLOCK or width % pack or max(pieces, rows) >= 2**31 - _TILE:
        return None
    scales_in_order = not job.swizzled or ((batch == 1 or rows % 128 == 0) and pieces < 2**24)
    piece_is_block = block_height == 1 and block_width == size
    flat = piece_is_block and columns % size == 0 and scales_in_order
    return QuantizeConfig(
        element=codec_of(element, job.saturate),
        scale=None if scale.bits == 32 else codec_of(scale),
        rule=job.rule,
        spare=spare_steps(element, job.rule),
        swizzled=job.swizzled,
        pads_scales=job.swizzled and job.rule != "given" and _has_padding(job),
        find_global=job.find_global,
        measured=measured,
        flat=flat,
        in_runs=flat and 16 <= size <= 128 and (pack > 1 or scale.bits == 32),
        whole_vectors=columns % 16 == 0 and width % 16 == 0,
        convert=convert,
        reach=float(element.max * scale.max) if job.find_global else 1.0,
        limit=float_bits(min(torch.finfo(dtype).max, FORMATS["float32"].max)),
        bits=job.bits,
        pack=pack,
        pack_bytes=packed_bytes(pack, job.bits),
        height=height,
        width=width,
        span=next_power_of_two(width),
        size=size,
        # Rows that are not aligned are loaded one value at a time, with an address for each.
        pieces=max((_TILE if columns % 16 == 0 else _TILE // 4) // size, 1),
    )


def launches(name: str, buffers: Buffers, job: Job, convert: str) -> list[Launch]:
    """Returns the kernel launches of a job that has a config, in order."""
    values, *other_buffers = buffers.shaped(job)
    config = config_for(job, values.dtype, convert)
    assert config is not None
    if values.dtype == torch.bfloat16:
        values = values.view(torch.int16)
    batch, rows, columns = job.shape
    steps = []
    extremes, measurers = None, 0
    if config.measured or config.find_global:
        run_length = min(job.block_rows, rows) * columns if config.measured else values.numel()
        runs = values.numel() // run_length
        measurers = min(ceil_div(run_length, LARGEST_BLOCK), MOST_MEASURERS.value)
        extremes = values.new_empty(2 * runs * measurers, dtype=torch.int32)
        finite_only = config.find_global
        signed = buffers.zero_point is not None
        measuring = values, extremes, run_length, measurers, finite_only, signed, LARGEST_BLOCK
        options = {"num_warps": 8, **OPTIONS}
        steps.append(Launch(triton_kernels.measure, (runs * measurers,), measuring, options))

    pieces = batch * ceil_div(rows, config.height) * ceil_div(columns, config.width)
    programs = ceil_div(pieces, config.pieces)
    # A block that is taller than the tensor keeps its height, on which the kernel is specialised.
    block_rows = min(job.block_rows, max(rows, config.height))
    block_columns = min(job.block_columns, columns)
    row_bytes = packed_bytes(columns, job.bits)
    sizes = batch, rows, columns, row_bytes, block_rows, block_columns
    arguments = values, *other_buffers, extremes, measurers, *sizes, config
    options = {"num_warps": 16 if config.rule == "search" else 4, **OPTIONS}
    steps.append(Launch(getattr(triton_kernels, name), (programs,), arguments, options))
    return steps


def try_launching(name: str, config: Hashable, steps: Iterable[Launch]) -> bool:
    """Returns whether Triton did the job. A kernel that has failed once is not tried again."""
    cause = _failures.get((name, config)) if _failures else None
    if cause is None:
        try:
            for launch in steps:
                launch.run()
            return True
        except NOT_THE_KERNELS_FAULT:
            raise
        except Exception as error:
            cause = _failures[name, config] = cause_of(error)
    message = f"Triton could not run `{name}`, so torch's slower operations do it: {cause}."
    warn_once(("quantizing", cause), message, RuntimeWarning)
    return False


def _run(name: str, buffers: Buffers, job: Job, convert: str = "") -> None:
    config = config_for(job, buffers.values.dtype, convert)
    if config is None or not try_launching(name, config, launches(name, buffers, job, convert)):
        getattr(reference, name)(buffers, job)


def _matches_reference(convert: str, job: Job, device: torch.device) -> bool:
    """Whether an instruction rounds as the reference does.

    It is tried on every bfloat16, which includes each tie, and on the float32 on either side.
    """
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu") << 16
    values = torch.cat([bits, bits + 1, bits - 1]).view(torch.float32)
    count = len(values)
    job = Job(
        job.element, job.bits, batch=1, rows=1, columns=count, block_rows=1, block_columns=count
    )
    expected = torch.empty(packed_bytes(count, job.bits), dtype=torch.uint8, device="cpu")
    reference.quantize(Buffers(values, expected), job)
    codes = torch.empty_like(expected, device=device)
    _run("quantize", Buffers(values.to(device), codes), job, convert)
    return torch.equal(codes.cpu(), expected)


def conversion(job: Job, device: torch.device) -> str:
    """Returns the PTX of the GPU's conversion instruction, or "" to convert in software.

    An instruction is checked at its first use, which waits for the GPU.
    """
    key = job.element, job.bits, device
    if key not in _conversions:
        convert = conversion_for(job.element, job.bits, capability_of(device))
        if convert and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return ""
        if convert and not _matches_reference(convert, job, device):
            warnings.warn(
                f"This GPU rounds to {job.element} differently, so it is done in software.",
                stacklevel=1,
            )
            convert = ""
        _conversions[key] = convert
    return _conversions[key] if job.saturate else ""


def quantize(buffers: Buffers, job: Job) -> None:
    _run("quantize", buffers, job, conversion(job, buffers.values.device))


def dequantize(buffers: Buffers, job: Job) -> None:
    _run("dequantize", buffers, job)
