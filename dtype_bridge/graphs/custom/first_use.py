"""The first-use check of a user's graph: a kernel's outputs against the reference's.

The reference is our float64 evaluation of the same graph on the same inputs. A port is cuDNN's name
for one of a node's inputs or outputs, such as "Y". `buffers` has the kernel's outputs by their
uids, which are cuDNN's numbers for tensors. A virtual tensor passes between nodes, with no buffer.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.custom.reference import memory
from dtype_bridge.graphs.custom.reference.block_scales import descaled
from dtype_bridge.graphs.custom.reference.evaluation import Evaluation
from dtype_bridge.graphs.custom.reference.graph import CudnnGraph, GraphNode, GraphTensor

_USUAL_ERROR = 0.02  # Of 16-bit values on the way, and of TF32.
_FP8_ATTENTION_ERROR = 0.15  # It rounds its probabilities and their gradients to FP8.
_BOOLEAN_ERROR = 0.15  # A value next to a threshold may fall on either side.
_GAIN_ERROR = 0.05
# An integer's relative error is taken as this over the format's largest value: 16 / 127 for int8.
# It is more than half a step, since few results fill the format's range.
_INTEGER_ERROR_IN_STEPS = 16
# Kernels differ in what they write to these ports.
_UNSPECIFIED_PORTS = "Amax_S", "amax_dP", "score_max", "score_sum_exp"


class _OutputValues(NamedTuple):
    """One output's float64 values, from the kernel and from the reference."""

    output: GraphTensor
    written: Tensor
    expected: Tensor


def _allowed_error(graph: CudnnGraph, output: GraphTensor) -> float:
    """Returns the largest relative error of an output that rounding explains.

    That is the error of the computation plus that of rounding to the output's format. A boolean has
    one fixed bound.
    """
    output_format = output.format
    if output_format.kind == "bool":
        return _BOOLEAN_ERROR
    is_fp8_attention = any(node.kind.startswith(("SDPA_FP8", "SDPA_MXFP8")) for node in graph.nodes)
    computing_error = _FP8_ATTENTION_ERROR if is_fp8_attention else _USUAL_ERROR
    if output_format.kind == "float":
        return computing_error + output_format.eps / 2
    return computing_error + _INTEGER_ERROR_IN_STEPS / output_format.max


def _written_values(
    reference: Evaluation, buffers: Mapping[int, Tensor], output: GraphTensor
) -> Tensor:
    """Returns what the kernel wrote to an output's buffer, in float64 and without padding."""
    values = memory.read(buffers[output.uid], output, reference.offsets_of(output))
    without_padding = tuple(slice(size) for size in reference.value_of(output).shape)
    return values[without_padding]


def _dequantized_comparison(
    reference: Evaluation, buffers: Mapping[int, Tensor], node: GraphNode
) -> _OutputValues:
    """Returns a quantize node's output, with the kernel's and the reference's dequantized values.

    The codes cannot be compared. A kernel may round a block's scale the other way, which changes
    all the codes of that block but hardly changes the values that they stand for.
    """
    codes = node.outputs["Y"]
    scales = node.outputs["scale"]
    # The block's size along each axis, such as [1, 1, 32]. `descaled` gives codes times scales.
    block = [1] * len(codes.shape)
    block[node.attributes.get("axis", -1)] = node.attributes["block_size"]
    expected = descaled(reference.value_of(codes), reference.value_of(scales), block)
    written_codes = _written_values(reference, buffers, codes)
    written_scales = _written_values(reference, buffers, scales)
    written = descaled(written_codes, written_scales, block)
    return _OutputValues(codes, written, expected)


def _comparisons(reference: Evaluation, buffers: Mapping[int, Tensor]) -> Iterator[_OutputValues]:
    """Yields each output, the values that the kernel wrote, and the reference's values.

    Block-quantized codes and their scales come as one output, dequantized. The outputs at
    `_UNSPECIFIED_PORTS` are left out.
    """
    for node in reference.graph.nodes:
        outputs = {port: tensor for port, tensor in node.outputs.items() if not tensor.is_virtual}
        if node.kind == "BLOCK_SCALE_QUANTIZE" and outputs.keys() == {"Y", "scale"}:
            yield _dequantized_comparison(reference, buffers, node)
            continue
        for port, output in outputs.items():
            if port not in _UNSPECIFIED_PORTS:
                written = _written_values(reference, buffers, output)
                yield _OutputValues(output, written, expected=reference.value_of(output))


def proves_anything(reference: Evaluation) -> bool:
    """Returns whether some output has a finite value other than zero.

    A first call on zeros, as for warming up, would let a dead kernel pass.
    """
    values = [reference.value_of(output) for output in reference.graph.outputs]
    return any(bool(each.nan_to_num(nan=0, posinf=0, neginf=0).any()) for each in values)


def _mismatch(actual: Tensor, expected: Tensor, allowed_error: float) -> str | None:
    """Returns how two flat tensors differ by more than rounding, or None if they do not."""
    relative_error = (actual - expected).norm() / expected.norm()
    error = float(relative_error.nan_to_num(math.inf))
    if error > allowed_error:
        return f"is off by {error:.2g}, where rounding explains {allowed_error:.2g}"
    # A wrong scale can hide within the allowed error, so the gain is checked as well. That is the
    # least-squares factor in actual = gain * expected, which should be 1.
    gain = float(actual @ expected / expected.square().sum())
    gain_standard_error = error / math.sqrt(len(expected))  # If the error is only noise.
    # Three standard errors are allowed on top, so that a small, noisy output does not fail.
    if abs(gain - 1) > _GAIN_ERROR + 3 * gain_standard_error:
        return f"is {gain:.2f} times the right one"
    return None


def fault_in(reference: Evaluation, buffers: Mapping[int, Tensor]) -> str | None:
    """Returns what is wrong with the outputs that a kernel has written, or None if they pass.

    Only values that are finite in the reference are compared. An output that is all zero there
    passes, as it has no relative error.
    """
    for values in _comparisons(reference, buffers):
        is_defined = values.expected.isfinite()
        actual = values.written[is_defined]
        expected = values.expected[is_defined]
        if torch.equal(actual, expected):
            continue
        if not expected.any():  # A relative error would divide by zero.
            continue
        allowed_error = _allowed_error(reference.graph, values.output)
        mismatch = _mismatch(actual, expected, allowed_error)
        if mismatch is not None:
            return f"{values.output.name} {mismatch}"
    return None
