"""How a kernel that quantizes its own result lays it out."""

import torch

from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.tensors.inputs import InputFormat, InputQuantizer
from dtype_bridge.tensors.layout import can_swizzle


def quantizer_of(problem: Problem) -> InputQuantizer:
    """Returns the layout of a quantized result."""
    output = problem.outputs[0]
    assert output.scheme is not None
    how = InputFormat(output.scheme, axis=-1, swizzled=can_swizzle(output.scheme))
    is_static = problem.sample_named("out_scale") is not None
    return InputQuantizer(torch.Size(output.shape), output.dtype, None, how, is_static)
