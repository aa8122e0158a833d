"""quantize: a tensor to the codes and scales of any scheme."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.gptq import quantize_with_gptq
from dtype_bridge.tensors.rounding.transcoding import transcode
from dtype_bridge.tensors.scaling import ScaleOptions, scaled_and_rounded
from dtype_bridge.tensors.schemes import as_scheme


def quantize(
    x: Tensor | QuantizedTensor,
    scheme: object,
    axis: int | Sequence[int] = -1,
    scale_rule: str | None = None,
    scale: Tensor | float | None = None,
    swizzle: bool | str = False,
    *,
    global_scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    batch_dims: int = 0,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
    hessian: Tensor | None = None,
) -> QuantizedTensor:
    """Converts `x` to a scheme: a preset's name, a `Scheme`, or a low-precision dtype.

    Blocks run along `axis`; for one scale on each channel of a convolution's weight, use a `_row`
    scheme with `axis=(1, 2, 3)`. `scale` fixes the scales beforehand. In a scheme with two levels,
    a single number fixes the global scale and leaves those of the blocks to be found.

    The first `batch_dims` axes are a batch of tensors, each with a tensor-level scale of its own.
    `hessian` is X^T X for the inputs X of this weight, which GPTQ then rounds for the least error
    in X @ x^T. A QuantizedTensor keeps its values exactly wherever the scheme can hold them.
    """
    options = ScaleOptions(scale_rule, scale, global_scale, zero_point, rounding, generator)
    if hessian is not None:
        q = quantize_with_gptq(hessian, x, as_scheme(scheme), axis, batch_dims, options)
    elif isinstance(x, QuantizedTensor):
        q = transcode(x, as_scheme(scheme), axis, batch_dims, options)
    else:
        return scaled_and_rounded(QuantizedTensor, x, scheme, axis, batch_dims, options, swizzle)
    return q.swizzle(swizzle) if swizzle else q
