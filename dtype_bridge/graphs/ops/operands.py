"""An operand, which is a tensor or a QuantizedTensor, and the dtypes that it is computed in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import WIDE_FLOATS, format_of

Operand = Tensor | QuantizedTensor
# In the order of `Operator.operand_names`. An absent one is None, which the first never is.
Operands = tuple[Operand, *tuple[Operand | None, ...]]


def element_of(operand: Operand) -> Format:
    """Returns the format of an operand's codes, or of its values if it is plain."""
    if isinstance(operand, QuantizedTensor):
        return format_of(operand.element_type)
    return format_of(operand.dtype)


def name_of(operand: Operand) -> str:
    """Returns the name of an operand's scheme, or of its dtype if it is plain."""
    return str(operand.scheme) if isinstance(operand, QuantizedTensor) else element_of(operand).name


def data_of(operand: Operand) -> Tensor:
    """Returns a quantized operand's codes, or a plain operand itself."""
    return operand.data if isinstance(operand, QuantizedTensor) else operand


def is_high_precision(operand: Operand) -> bool:
    """Returns whether an operand is a plain float tensor of 16 bits or more."""
    return isinstance(operand, Tensor) and operand.dtype in WIDE_FLOATS


def has_zero_point(operand: Operand) -> bool:
    return isinstance(operand, QuantizedTensor) and operand.scheme.zero_point


def values_of(operand: Operand, dtype: torch.dtype) -> Tensor:
    """Returns an operand's values in `dtype`, with no copy if it is a tensor of that dtype."""
    if isinstance(operand, QuantizedTensor):
        return operand.dequantize(dtype)
    return operand if operand.dtype == dtype else cast(operand, dtype)


def compute_dtype(factors: Sequence[Operand]) -> torch.dtype:
    """Returns what quantized operands are upcast to, where a GPU cannot multiply them as stored.

    That is the dtype of the first high-precision factor, or bfloat16 if there is none.
    """
    for factor in factors:
        if is_high_precision(factor):
            return factor.dtype
    return torch.bfloat16


def accumulator(factors: Sequence[Operand]) -> torch.dtype:
    """Returns the dtype in which the reference multiplies these operands: float32 or float64.

    It is float64 for operands of float64, and for a plain int8 input, whose sums it holds exactly.
    """
    needs_doubles = compute_dtype(factors) == torch.float64 or factors[0].dtype == torch.int8
    return torch.float64 if needs_doubles else torch.float32


def gradient_dtype(factors: Sequence[Operand], grad: Tensor) -> torch.dtype:
    """Returns the dtype in which gradients are computed.

    On a GPU it is the dtype of `grad`, if the forward pass computed in that dtype too. Otherwise,
    and always on the CPU, where 16 bits are slower, it is float32 or float64.
    """
    matches_all_factors = all([x.dtype == grad.dtype for x in factors])
    matches_forward = matches_all_factors or grad.dtype == compute_dtype(factors)
    if matches_forward and not grad.is_cpu:
        return grad.dtype
    return accumulator(factors)


def check_factors(factors: Sequence[Operand]) -> None:
    """Checks the operands that are multiplied with each other.

    Raises ArgumentError unless each is quantized, float, FP8 or int8, and the plain floats of 16
    bits or more all have one dtype.
    """
    for operand in factors:
        if isinstance(operand, QuantizedTensor) or is_high_precision(operand):
            continue
        if not element_of(operand).is_fp8 and operand.dtype != torch.int8:
            raise ArgumentError(
                f"A plain operand is float, FP8 or int8, not {operand.dtype}. "
                "Wrap other codes with their scales in a QuantizedTensor."
            )
    float_dtypes = [x.dtype for x in factors if is_high_precision(x)]
    for dtype in float_dtypes:
        if dtype != float_dtypes[0]:
            raise ArgumentError(
                f"The operands are {float_dtypes[0]} and {dtype}. Cast one to the other."
            )


def _lacks_batch_axis(rank: int, memory_format: torch.memory_format) -> bool:
    """Returns whether this is one channels-last image, for which torch has no memory format."""
    return (rank, memory_format) in ((3, torch.channels_last), (4, torch.channels_last_3d))


def in_format(y: Tensor, memory_format: torch.memory_format) -> Tensor:
    """Does what `contiguous` does, also for one image with no batch axis."""
    if _lacks_batch_axis(y.dim(), memory_format):
        return y[None].contiguous(memory_format=memory_format)[0]
    return y.contiguous(memory_format=memory_format)


def empty_in_format(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    memory_format: torch.memory_format,
) -> Tensor:
    """Does what `torch.empty` does, also for one image with no batch axis."""
    is_channels_last = memory_format is not torch.contiguous_format  # Most calls stop here.
    if is_channels_last and _lacks_batch_axis(len(shape), memory_format):
        return empty_in_format((1, *shape), dtype, device, memory_format)[0]
    return torch.empty(size=shape, dtype=dtype, device=device, memory_format=memory_format)
