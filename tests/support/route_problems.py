"""Small operands and problems for the tests of routes, and a comparison with float64."""

import torch

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.runtime.problem import Problem


def varied(kind, *shape, source=torch.float32, **options):
    """A random operand of a dtype or scheme, whose magnitudes vary along every axis.

    So a scale in the wrong place shows.
    """
    x = torch.randn(shape)
    for axis, size in enumerate(shape):
        gains = 1.5 + torch.arange(size).mul(0.37 + axis).sin()
        x *= gains.view(-1, *[1] * (len(shape) - axis - 1))
    if isinstance(kind, torch.dtype):
        return x.mul(4).round().clamp(-127, 127).to(kind) if kind == torch.int8 else x.to(kind)
    return db.quantize(x.to(source), kind, **options)


def misaligned(tensor, offset=1):
    """The same values, contiguous, so many elements into their memory."""
    memory = tensor.new_empty(offset + tensor.numel())
    return memory[offset:].view(tensor.shape).copy_(tensor)


def problem_and_operands(function, *arguments, **options):
    call = call_of(function, *arguments, **options)
    return Problem.of(call.operator, call.options, call.operands), call.operands


def problem_of(function, *arguments, **options):
    return problem_and_operands(function, *arguments, **options)[0]


def assert_near(actual, expected, tolerance=1e-5):
    """No value is further off than this fraction of the largest."""
    if isinstance(actual, db.QuantizedTensor):
        actual = actual.dequantize(torch.float64)
    assert actual.shape == expected.shape
    assert (actual.double() - expected).abs().max() <= tolerance * expected.abs().max()
