"""Tries a kernel on seeded operands against the reference, before it is trusted with real ones."""

import math
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.graphs.operator import (
    Operand,
    Operands,
    accumulator,
    element_of,
    is_wide,
    reference_arithmetic,
    widened,
)
from dtype_bridge.graphs.problem import Problem, span_of
from dtype_bridge.graphs.routes.route import Run
from dtype_bridge.tensors.casts import encode, pack
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, pack_size, packed_bytes

_PERIOD = (
    8 * 8191
)  # A pattern of this many values repeats, so a probe needs no wide copy of a weight.


def _like(sample: Tensor, pattern: Tensor, device: torch.device) -> Tensor:
    """The pattern, in a tensor with the sample's strides and alignment."""
    span = sample.storage_offset() + span_of(sample.shape, sample.stride())
    room = (
        as_bytes(pattern[:span])
        .to(device)
        .repeat(ceil_div(int(span), len(pattern)))
        .view(sample.dtype)
    )
    return room.as_strided(sample.shape, sample.stride(), sample.storage_offset())


def _stored(values: Tensor, record: Format, dtype: torch.dtype) -> Tensor:
    return values.to(dtype) if record.bits > 8 else encode(values, record.name)


def _random(
    sample: Operand, size: float, device: torch.device, generator: torch.Generator
) -> Operand:
    """Values of about this size, under scales that differ from block to block."""
    normal, other = torch.randn(2, _PERIOD, generator=generator, device="cpu", dtype=torch.float32)
    element = element_of(sample)
    if not isinstance(sample, QuantizedTensor):
        size = 16 if element.kind == "int" else max(size, element.smallest_normal * 4)
        return _like(sample, _stored(normal * size, element, sample.dtype), device)
    spread, middle = (element.max - element.min) / 8, (element.max + element.min) / 2
    data = _like(
        sample.data, pack(encode(normal * spread + middle, element.name), element.bits), device
    )
    axis = axes_of(sample.axis)[-1]
    if ragged := (*sample.shape, 1)[axis] % pack_size(element.bits):  # Padding is zeros.
        tail = packed_bytes(ragged, element.bits)
        mask = pack(
            torch.arange(pack_size(element.bits)).lt(ragged).to(torch.uint8) * 255, element.bits
        )
        last = as_bytes(data).movedim(axis, -1)[..., -tail:]
        last.as_strided(
            [n if s else 1 for n, s in zip(last.shape, last.stride(), strict=True)], last.stride()
        ).bitwise_and_(mask.to(device))
    factors, record = (other / 2).exp2(), format_of(sample.scheme.scale)
    second = sample.global_scale
    blocks = (
        factors
        if second is not None
        else (factors * size / spread).clamp(min=record.smallest_normal)
    )
    zeros = sample.zero_point
    return sample._with(
        data=data,
        scale=_like(sample.scale, _stored(blocks, record, torch.float32), device),
        global_scale=None if second is None else _like(second, factors * size / spread, device),
        zero_point=None
        if zeros is None
        else _like(zeros, encode(other + middle, element.name), device),
    )


def operands_for(problem: Problem, device: torch.device) -> Operands:
    """Seeded operands with the problem's specs, whose results are of about size 1."""
    operator, generator = problem.operator, torch.Generator().manual_seed(0)
    depth = max(operator.depth(problem.options, problem.samples), 1)

    def made(name: str, sample: Any) -> Any:
        if (fixed := operator.probe_operand(name, problem.samples, device)) is not None:
            return _like(sample, fixed.new_zeros(1, dtype=sample.dtype), device).copy_(fixed)
        if name == "out_scale":
            return _like(sample, torch.tensor([0.02]), device)
        return _random(sample, depth**-0.5 if name in operator.weights else 1, device, generator)

    pairs = zip(operator.operands, problem.samples, strict=True)
    return tuple(None if sample is None else made(name, sample) for name, sample in pairs)


def tolerance(problem: Problem, tf32: bool) -> float:
    """The relative error that rounding explains: of widened operands, and of a narrow result."""
    output, factors = problem.outputs[0], problem.operator.factors(problem.samples)
    exact = not tf32 and all(is_wide(x) and x.dtype.itemsize > 2 for x in factors)
    result = format_of(output.scheme.element if output.scheme else output.dtype)
    step = result.eps if result.kind == "float" else 1 / result.max
    # A result that lies near a tie may round either way.
    own = problem.operator.tolerance(problem.options, problem.samples)
    return own + (1e-4 if exact or output.dtype == torch.int32 else 0.015) + step / 3


def error_of(results: list[Operand], expected: list[Operand]) -> float:
    """The larger of the relative error, and a quarter of the worst error over the largest value."""
    worst = 0.0
    for ours, theirs in zip(results, expected, strict=True):
        if (type(ours), ours.shape, ours.dtype) != (type(theirs), theirs.shape, theirs.dtype):
            return math.inf
        exact = widened(theirs, torch.float32)
        difference = widened(ours, torch.float32).to(exact.device) - exact
        errors = difference.norm() / exact.norm(), difference.abs().max() / exact.abs().max() / 4
        if difference.any():
            worst = max(worst, *[float(error.nan_to_num(math.inf)) for error in errors])
    return worst


def fault_of(run: Run, problem: Problem, device: torch.device, tf32: bool) -> str | None:
    """What is wrong with a prepared kernel, if anything. It waits for the device."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        operands = operands_for(problem, device)
        arithmetic = reference_arithmetic(accumulator(problem.operator.factors(operands)))
        expected = problem.operator.compute(problem.options, operands, arithmetic)
        error, allowed = error_of(run(operands, None), expected), tolerance(problem, tf32)
    if error > allowed:
        return f"its result is off by {error:.2g}, where rounding explains {allowed:.2g}"
    return None
