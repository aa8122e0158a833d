"""Launches the Triton kernels on CUDA tensors."""

import functools
import warnings

import torch

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.tensors.kernels import reference, triton_kernels
from dtype_bridge.tensors.kernels.codec import float_bits
from dtype_bridge.tensors.kernels.devices import capability_of
from dtype_bridge.tensors.kernels.failures import NOT_THE_KERNELS_FAULT, cause_of, warn_once
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.kernels.triton_codec import codec_of, conversion_for
from dtype_bridge.tensors.kernels.triton_kernels import QuantizeConfig
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.storage import ceil_div, pack_size, packed_bytes

# In values: a program's usual tile, and the largest block that one program holds.
_TILE, _LARGEST_BLOCK = 8192, 16384
# Each of these would change the last bit: a fused multiply-add, and subnormals flushed to zero.
# AMD's back end lacks the second option, and does not flush.
_OPTIONS = {"enable_fp_fusion": False} | (
    {} if torch.version.hip else {"enable_reflect_ftz": False}
)
_conversions: dict[tuple[str, int, torch.device], str] = {}
_failures: dict[
    tuple[str, QuantizeConfig], str
] = {}  # Why a kernel could not be built or launched.


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.lru_cache(maxsize=1024)
def config_for(job: Job, dtype: torch.dtype, convert: str) -> QuantizeConfig | None:
    """None for the rare jobs that are left to torch's operations."""
    batch, rows, columns = job.shape
    element, scale, pack = FORMATS[job.element], FORMATS[job.scale], pack_size(job.bits)
    height, width = min(job.block_rows, rows), min(job.block_columns, columns)
    finding, is_run = job.rule not in ("none", "given"), width == columns and rows % height == 0
    if width == columns:  # Any wider piece will do, and fewer widths mean fewer kernels.
        width = _power_of_two(max(width, pack))
    if job.block_rows >= rows:  # And so will any taller one.
        tallest = max(_LARGEST_BLOCK // _power_of_two(width), height)
        height = min(_power_of_two(job.block_rows), tallest)
    too_large = _power_of_two(height) * _power_of_two(width) > _LARGEST_BLOCK
    measured = finding and is_run and too_large and job.rule != "search" and not job.find_global
    if measured or (not finding and too_large and (width >= columns or width % _TILE == 0)):
        height, width = 1, min(width, _TILE)
    size = _power_of_two(height) * _power_of_two(width)
    pieces = batch * ceil_div(rows, height) * ceil_div(columns, width)
    if size > _LARGEST_BLOCK or width % pack or max(pieces, rows) >= 2**31 - _TILE:
        return None
    in_order = not job.swizzled or ((batch == 1 or rows % 128 == 0) and pieces < 2**24)
    is_block = (1, size) == (min(job.block_rows, rows), min(job.block_columns, columns))
    flat = is_block and columns % size == 0 and in_order
    return QuantizeConfig(
        element=codec_of(element, job.saturate),
        scale=None if scale.bits == 32 else codec_of(scale),
        rule=job.rule,
        spare=int(job.rule == "up" and element.max - element.min > 1),
        swizzled=job.swizzled,
        find_global=job.find_global,
        measured=measured,
        flat=flat,
        in_runs=flat and 16 <= size <= 128 and (pack > 1 or scale.bits == 32),
        whole_vectors=columns % 16 == width % 16 == 0,
        convert=convert,
        reach=float(element.max * scale.max) if job.find_global else 1.0,
        limit=float_bits(min(torch.finfo(dtype).max, FORMATS["float32"].max)),
        bits=job.bits,
        pack=pack,
        pack_bytes=packed_bytes(pack, job.bits),
        height=height,
        width=width,
        span=_power_of_two(width),
        size=size,
        pieces=max(_TILE // size, 1),
    )


def launches(name: str, buffers: Buffers, job: Job, convert: str) -> list[Launch]:
    """Returns the kernels of a job that has a config, in order."""
    values, *rest = buffers.shaped(job)
    config = config_for(job, values.dtype, convert)
    assert config is not None
    values = values.view(torch.int16) if values.dtype == torch.bfloat16 else values
    batch, rows, columns = job.shape
    steps, ends = [], None
    if config.measured or config.find_global:
        length = min(job.block_rows, rows) * columns if config.measured else values.numel()
        runs = values.numel() // length
        ends = values.new_zeros(2 * runs, dtype=torch.int32)
        arguments = (
            values,
            ends,
            length,
            config.find_global,
            buffers.zero_point is not None,
            _LARGEST_BLOCK,
        )
        programs = runs * ceil_div(length, _LARGEST_BLOCK)
        steps.append(
            Launch(triton_kernels.measure, (programs,), arguments, {"num_warps": 8, **_OPTIONS})
        )
    pieces = batch * ceil_div(rows, config.height) * ceil_div(columns, config.width)
    # A block that is taller than the tensor keeps its height, on which the kernel is specialised.
    block_rows = min(job.block_rows, max(rows, config.height))
    block_columns = min(job.block_columns, columns)
    sizes = *job.shape, packed_bytes(columns, job.bits), block_rows, block_columns
    grid, inputs = (ceil_div(pieces, config.pieces),), (values, *rest, ends, *sizes, config)
    options = {"num_warps": 4 if config.rule != "search" else 16, **_OPTIONS}
    return [*steps, Launch(getattr(triton_kernels, name), grid, inputs, options)]


def _launched(name: str, buffers: Buffers, job: Job, convert: str) -> bool:
    """Returns whether Triton did the job. A kernel that has failed once is not tried again."""
    config = config_for(job, buffers.values.dtype, convert)
    if config is None:
        return False
    cause = _failures.get((name, config)) if _failures else None
    if cause is None:
        try:
            for launch in launches(name, buffers, job, convert):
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
    if not _launched(name, buffers, job, convert):
        getattr(reference, name)(buffers, job)


def _converts_rightly(convert: str, job: Job, device: torch.device) -> bool:
    """On every bfloat16, which includes each tie, and on the float32 numbers on either side."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32, device="cpu") << 16
    values = torch.cat([bits, bits + 1, bits - 1]).view(torch.float32)
    count = len(values)
    job = Job(job.element, job.bits, 1, 1, count, 1, count)
    expected = torch.empty(packed_bytes(count, job.bits), dtype=torch.uint8, device="cpu")
    reference.quantize(Buffers(values, expected), job)
    codes = torch.empty_like(expected, device=device)
    _run("quantize", Buffers(values.to(device), codes), job, convert)
    return torch.equal(codes.cpu(), expected)


def _conversion(job: Job, device: torch.device) -> str:
    """The card's own instruction for a job. Checking it, at its first use, waits for the card."""
    key = job.element, job.bits, device
    if key not in _conversions:
        convert = conversion_for(job.element, job.bits, capability_of(device))
        if convert and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return ""
        if convert and not _converts_rightly(convert, job, device):
            warnings.warn(
                f"This card rounds to {job.element} differently, so it is done in software.",
                stacklevel=1,
            )
            convert = ""
        _conversions[key] = convert
    return _conversions[key] if job.saturate else ""


def quantize(buffers: Buffers, job: Job) -> None:
    _run("quantize", buffers, job, _conversion(job, buffers.values.device))


dequantize = functools.partial(_run, "dequantize")
