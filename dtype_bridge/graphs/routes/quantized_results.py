"""How a kernel that quantizes its own result lays it out."""

import torch

from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.tensors.inputs import InputFormat, InputQuantizer
from dtype_bridge.tensors.layout import can_swizzle


def quantizer_of(problem: Problem) -> InputQuantizer:
    """Returns the quantizer of the problem's first output, which has to have a scheme.

    Blocks run along the last axis, and their scales are swizzled if the scheme allows it. If the
    call has an `out_scale`, the quantizer is static: it takes that as the tensor-level scale.
    """
    output = problem.outputs[0]
    assert output.scheme is not None
    result_format = InputFormat(output.scheme, axis=-1, swizzled=can_swizzle(output.scheme))
    has_given_scale = problem.sample_named("out_scale") is not None
    return InputQuantizer(
        torch.Size(output.shape),
        output.dtype,
        memory=None,  # The values are contiguous.
        how=result_format,
        is_static=has_given_scale,
    )
