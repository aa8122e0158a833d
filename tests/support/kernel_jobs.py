"""Jobs and buffers for calling a back end's kernels directly, and a check against the reference."""

import math
from types import SimpleNamespace

import torch
import triton_interpreter
from helpers import assert_same_values

import dtype_bridge as db
from dtype_bridge.tensors.kernels import gpu, reference
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.kernels.triton_codec import conversion_for
from dtype_bridge.tensors.kernels.triton_launch import Launch

UNWRITTEN = 0xA5  # Outputs start as this, so that a byte which a kernel skips is noticed.


def job_for(element, shape, block=None, scale="float32", rule=None, **fields):
    """Without a block it is a plain cast. With one, the rule is the scale type's usual one."""
    record, scale_name = db.info(element), db.info(scale).name
    usual_rule = "up" if scale_name == "float8_e8m0fnu" else "nearest"
    rule = rule or (usual_rule if block else "none")
    bits = fields.pop("bits", record.bits)
    return Job(record.name, bits, *shape, *(block or shape[1:]), scale_name, rule, **fields)


def varied(shape, dtype=torch.float32):
    """Values whose size changes along both of the last two axes."""
    by_row = torch.randint(-4, 5, (*shape[:-1], 1)).exp2()
    return (torch.randn(shape) * by_row * torch.randn(shape[-1]).exp2()).to(dtype)


def extreme(columns):
    """[1, 290, columns]: a row at every exponent of float32, and rows of special values."""
    exponents = torch.arange(-150, 129, dtype=torch.float64)[:, None]
    largest = torch.finfo(torch.float32).max
    sweep = (2 * torch.rand(279, columns, dtype=torch.float64) - 1) * exponents.exp2()
    special = torch.randn(11, columns)
    special[0], special[1] = 0.0, -0.0
    special[2], special[3] = special[2].abs(), -special[3].abs()
    special[4, 1], special[5, 2], special[6, -1] = math.nan, math.inf, -math.inf
    special[7, 0], special[7, 1] = largest, -largest
    special[8] = 2.0**-149
    special[9] = -(2.0**-149)
    special[10, ::2] = -0.0
    return torch.cat([sweep.clamp(-largest, largest).float(), special])[None]


def buffers_for(values, job, affine=False, global_scale=None, seed=None):
    """Unwritten outputs. For the rule "given", the scales and zero points are random."""

    def unwritten(count, dtype=torch.uint8):
        return values.new_full((count * dtype.itemsize,), UNWRITTEN, dtype=torch.uint8).view(dtype)

    pack = 8 // math.gcd(job.bits, 8)
    data = unwritten(job.batch * job.rows * math.ceil(job.columns / pack) * pack * job.bits // 8)
    seed = None if seed is None else torch.tensor([seed])
    if job.rule == "none":
        return Buffers(values, data, seed=seed)
    down, across = math.ceil(job.rows / job.block_rows), math.ceil(job.columns / job.block_columns)
    if job.swizzled:
        down, across = math.ceil(down / 128) * 128, math.ceil(across / 4) * 4
    count = job.batch * down * across
    scale = unwritten(count, torch.float32 if job.scale == "float32" else torch.uint8)
    zero_point = unwritten(count) if affine else None
    if job.rule == "given":
        wanted = 0.01 + torch.rand(count)
        scale = wanted if job.scale == "float32" else db.encode(wanted, job.scale)
        zero_point = zero_point.random_(2**job.bits) if affine else None
    if job.find_global:
        global_scale = unwritten(1, torch.float32)
    elif global_scale is not None:
        global_scale = torch.tensor([global_scale])
    return Buffers(values, data, scale, zero_point, global_scale, seed)


def cloned(buffers):
    return Buffers(*[None if tensor is None else tensor.clone() for tensor in buffers])


def interpreted(capability=800):
    """The Triton kernels as a back end that interprets them, and never falls back."""

    def run(name, buffers, job, convert):
        for launch in gpu.launches(name, buffers, job, convert):
            triton_interpreter.interpret(launch)

    def quantize(buffers, job):
        run("quantize", buffers, job, conversion_for(job.element, job.bits, capability))

    def dequantize(buffers, job):
        run("dequantize", buffers, job, "")

    return SimpleNamespace(quantize=quantize, dequantize=dequantize)


def interpret(kernel, *arguments, programs=1):
    triton_interpreter.interpret(Launch(kernel, (programs,), arguments, {}))


def assert_quantizes_as_reference(backend, buffers, job):
    expected = cloned(buffers)
    reference.quantize(expected, job)
    backend.quantize(buffers, job)
    for name in ("global_scale", "scale", "zero_point", "data", "values"):
        if getattr(expected, name) is not None:
            assert_same_values(getattr(buffers, name), getattr(expected, name))


def assert_dequantizes_as_reference(backend, buffers, job):
    job = job._replace(rule="none" if job.rule == "none" else "given", find_global=False)
    buffers = buffers._replace(values=torch.full_like(buffers.values, 12345), seed=None)
    expected = cloned(buffers)
    reference.dequantize(expected, job)
    backend.dequantize(buffers, job)
    assert_same_values(buffers.values, expected.values)


def plain_noise(seed, index):
    """The noise of csrc/kernels/noise.h, in Python's integers."""

    def murmur_finalizer(word):
        word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
        word = (word ^ word >> 13) * 0xC2B2AE35 % 2**32
        return word ^ word >> 16

    inner = murmur_finalizer((index ^ seed) % 2**32)
    return murmur_finalizer((inner + seed // 2**32 + index // 2**32) % 2**32) // 256 / 2**24
