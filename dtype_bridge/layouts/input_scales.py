"""The static scale of a layer's input, under each publisher's name for it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.layouts.compressed_tensors import INPUT_DIVISOR, INPUT_ZERO_POINT
from dtype_bridge.layouts.publishers import INPUT_SCALES
from dtype_bridge.layouts.stored import Value, dequantized
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import format_of


def input_scale_names(checkpoint: Mapping[str, Value], weight: str) -> dict[str, str]:
    """Returns the names of the tensors that hold a quantized weight's input scale, by suffix.

    For "fc.weight" that may be {"input_scale": "fc.input_scale"}. A stack of experts such as
    "experts.down_proj" has "experts.down_proj_input_scale".
    """
    stem = weight.removesuffix("weight") if weight.endswith("weight") else f"{weight}_"
    return {
        suffix: stem + suffix
        for suffix in (*INPUT_SCALES, INPUT_ZERO_POINT)
        if stem + suffix in checkpoint
    }


def _merged_scale_and_zero_point(
    scales: Tensor, zero_points: Tensor, element: Format
) -> tuple[Tensor, Tensor]:
    """Returns one scale and zero point to replace several, such as those of a stack's experts.

    Each pair represents the values from (element.min - zero point) * scale to
    (element.max - zero point) * scale. The result spans the lowest of those to the highest.
    """
    if (zero_points == zero_points[0]).all():
        return scales.max(), zero_points[0]
    low = ((element.min - zero_points) * scales).min()
    high = ((element.max - zero_points) * scales).max()
    scale = (high - low) / (element.max - element.min)
    return scale, (element.min - low / scale).round()


def _scale_and_zero_point(checkpoint: Mapping[str, Value], weight: str) -> tuple[Tensor, Tensor]:
    """Returns the largest stored scale of a weight's input, and its zero point or else 0.

    Raises if the scale is missing, or is not positive and finite.
    """
    names = input_scale_names(checkpoint, weight)
    stored = {suffix: dequantized(checkpoint[name]).float() for suffix, name in names.items()}
    zero_points = stored.pop(INPUT_ZERO_POINT, torch.zeros((), device="cpu"))
    zero_point = zero_points.reshape(-1)[0]  # Of several, only the first is used.
    suffix = next(iter(stored), None)  # The first of `INPUT_SCALES` that is there.
    if suffix is None or not stored[suffix].numel():
        raise CheckpointError(
            f"The config gives the input of {weight} a static scale, but it is missing. "
            "To keep the inputs unquantized, pass activations=False."
        )
    # compressed-tensors' global scale divides the values, and the other scales multiply.
    multipliers = stored[suffix].reciprocal() if suffix == INPUT_DIVISOR else stored[suffix]
    scale = multipliers.max()
    if not 0 < scale < torch.inf:
        raise CheckpointError(f"{names[suffix]} is not a positive and finite scale.")
    return scale, zero_point


def static_input_scale(
    checkpoint: Mapping[str, Value], weights: Iterable[str], scheme: Scheme
) -> dict[str, Tensor]:
    """Returns the keyword arguments that make `quantize` use the stored scale of an input.

    `weights` names one weight, or the experts of a stack, which share a scale that covers all of
    their ranges. `scheme` is the input's. The keys are "scale" or "global_scale", and "zero_point"
    if the scheme has one. Raises if a scale is missing, or is not positive and finite.
    """
    scales = []
    zero_points = []
    for weight in weights:
        scale, zero_point = _scale_and_zero_point(checkpoint, weight)
        scales.append(scale)
        zero_points.append(zero_point)
    keyword = "global_scale" if scheme.global_scale else "scale"
    if not scheme.zero_point:
        return {keyword: torch.stack(scales).max()}
    element = format_of(scheme.element)
    scale, zero_point = _merged_scale_and_zero_point(
        torch.stack(scales), torch.stack(zero_points), element
    )
    # `quantize` takes the code: the low bits of the two's complement.
    code = zero_point.to(torch.int8).view(torch.uint8) & (2**element.bits - 1)
    return {keyword: scale, "zero_point": code}
