"""A QuantizedTensor as a list of tensors, which torch's operators and prepared calls take.

The leaves are the codes, the scales, and then any global scale or zero points. Each may have any
dtype of the right size, so a layer hands over the integers that it holds, with no view of them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.tensors.base import Links, tensors_of
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import as_bytes, format_of, holder


def leaf_count(scheme: Scheme) -> int:
    """Returns how many tensors hold a quantized one: codes, scales, and any third.

    The third is the global scale or the zero points. No scheme has both.
    """
    return 3 if scheme.global_scale or scheme.zero_point else 2


def leaves_of(q: QuantizedTensor) -> list[Tensor]:
    """Returns the codes, scales and any global scale or zero points, with 8-bit types as uint8."""
    return [as_bytes(tensor) for tensor in tensors_of(q) if tensor is not None]


def from_leaves(
    spec: QuantizedSpec, leaves: Iterator[Tensor], links: Links | None = None
) -> QuantizedTensor:
    """Builds a tensor from the next leaves, as many as its scheme has.

    `spec` gives its scheme, shape and axis, and `links` any gradient or shared scales. The leaves
    are viewed in the scheme's dtypes, with no copy and no check.
    """
    scheme = spec.scheme
    # `holder` gives the torch dtype that a format is stored in.
    code_dtype = holder(format_of(scheme.element))
    scale_dtype = holder(format_of(scheme.scale))
    data = next(leaves).view(code_dtype)
    scale = next(leaves).view(scale_dtype)
    global_scale = next(leaves).view(torch.float32) if scheme.global_scale else None
    zero_point = next(leaves).view(code_dtype) if scheme.zero_point else None
    return assembled(spec, data, scale, global_scale, zero_point, links)


def for_operators_alone(
    spec: QuantizedSpec, leaves: list[Tensor], links: Links | None = None
) -> QuantizedTensor:
    """Builds a tensor from its leaves, without viewing them in the scheme's dtypes.

    Its codes may therefore be plain uint8, so only a traced operator may be given the result.
    """
    # No scheme has both a global scale and zero points, so `rest` has one leaf at most.
    data, scale, *rest = leaves
    global_scale = rest[0] if spec.scheme.global_scale else None
    zero_point = rest[0] if spec.scheme.zero_point else None
    return assembled(spec, data, scale, global_scale, zero_point, links)
