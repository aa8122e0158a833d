"""What follows a product: its activation, residual, amax and output type.

The amax is the output's largest magnitude. A plain tensor is one that is not a QuantizedTensor, so
plain FP8 has no scale. A tensor-level scale is one for the whole output, which `out_scale` can fix.
WIDE_FLOATS are torch's float dtypes of 16 bits or more.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.ops.operands import (
    Operand,
    check_factors,
    compute_dtype,
    in_format,
    is_high_precision,
    values_of,
)
from dtype_bridge.graphs.ops.operator import OperandsT, Operator, Output
from dtype_bridge.tensors.base import Links
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.gradients import proxy_for
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import Scheme, as_scheme
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import TORCH_DTYPES, WIDE_FLOATS, format_of

FP8_OUTPUTS = (torch.float8_e4m3fn, torch.float8_e5m2)
FP8_OUTPUT_SCHEMES = {Scheme(dtype): dtype for dtype in FP8_OUTPUTS}
_ALL_FP8 = frozenset(dtype for name, dtype in TORCH_DTYPES.items() if format_of(name).is_fp8)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class Epilogue(NamedTuple):
    """The options for what follows a product. `amax` asks for that as a second result."""

    activation: str | None = None
    out_dtype: str | None = None
    out_scheme: Scheme | None = None
    amax: bool = False


class EpilogueOptions(Protocol):
    """An Epilogue, or an operator's options that have the same fields among others."""

    @property
    def activation(self) -> str | None: ...
    @property
    def out_dtype(self) -> str | None: ...
    @property
    def out_scheme(self) -> Scheme | None: ...
    @property
    def amax(self) -> bool: ...


NO_EPILOGUE = Epilogue()
_OptionsT = TypeVar("_OptionsT", bound=EpilogueOptions)


class ProductOperator(Operator[_OptionsT, OperandsT]):
    """An operator that sums products, and then applies an epilogue to the sums."""

    addend_names: ClassVar[tuple[str, ...]] = ()  # The bias and the like.

    def finish(self, options: _OptionsT, sums: Tensor, operands: OperandsT) -> list[Operand]:
        """Returns the results from `sums`, the product before any bias, in torch operations."""
        raise NotImplementedError

    def padded(self, options: _OptionsT, operands: OperandsT) -> OperandsT:
        """Returns the operands with their rows padded to the next size that a kernel is built for.

        They are returned as they are if the rows of the output cannot be computed one by one.
        """
        # Added rows usually hold arbitrary values. Those could raise the amax, or a scale that the
        # whole output shares, so in these two cases they are copies of the last row.
        scheme = options.out_scheme
        has_tensor_scale = scheme is not None and (scheme.global_scale or not scheme.block)
        needs_copies = options.amax or has_tensor_scale
        places = self.row_operands(options, operands)  # The indexes of the operands to pad.
        return buckets.all_with_rows(operands, places, with_copies=needs_copies)

    def trimmed(self, result: Operand, output: Output) -> Operand:
        """Returns a result without the rows that `padded` added, in the output's shape."""
        return buckets.first_rows(result, output.shape)


def epilogue_of(
    activation: object, out_dtype: object, out_scheme: object, amax: object
) -> Epilogue:
    """Checks the arguments as users write them, and returns their Epilogue."""
    if activation is None and out_dtype is None and out_scheme is None and not amax:
        return NO_EPILOGUE
    activation_name = activation.strip().lower() if isinstance(activation, str) else None
    if activation is not None and activation_name not in ACTIVATIONS:
        raise ArgumentError(f"activation is one of {list(ACTIVATIONS)}, not {activation!r}.")
    dtype_name = None if out_dtype is None else format_of(out_dtype).name
    scheme = None if out_scheme is None else as_scheme(out_scheme)
    return Epilogue(activation_name, dtype_name, scheme, bool(amax))


def unclipped_dtype(out_dtype: object, x: object, w: object, out_scale: object) -> object:
    """Returns `out_dtype` as given, except where a plain FP8 input would make it FP8 by default.

    With no `out_scale` such an output would saturate, so the default there is the weight's dtype if
    that has 16 bits or more, and else bfloat16. `x` and `w` have not been checked yet.
    """
    if out_dtype is not None or out_scale is not None:
        return out_dtype
    if getattr(x, "dtype", None) not in _ALL_FP8:
        return None
    weight_dtype = getattr(w, "dtype", None)
    return weight_dtype if weight_dtype in WIDE_FLOATS else torch.bfloat16


def as_scale(out_scale: object, x: object) -> Tensor | None:
    """Returns a user's `out_scale` as a tensor on the device of the input `x`.

    None and a tensor are returned as they are. A number has to be positive and finite.
    """
    if out_scale is None or isinstance(out_scale, Tensor):
        return out_scale
    if not isinstance(out_scale, Real) or not 0 < float(out_scale) < math.inf:
        raise ArgumentError(f"out_scale must be positive and finite, but is {out_scale!r}.")
    return torch.full((), float(out_scale), dtype=torch.float32, device=getattr(x, "device", None))


def _requested_dtype(options: EpilogueOptions, x: Operand) -> torch.dtype:
    """Returns `out_dtype`, or else the input's dtype. Sums of plain int8 are int32.

    Raises ArgumentError if torch lacks that `out_dtype`.
    """
    if options.out_dtype is None:
        return torch.int32 if x.dtype == torch.int8 else x.dtype
    if options.out_dtype not in TORCH_DTYPES:
        raise _unwritable(options.out_dtype)
    return TORCH_DTYPES[options.out_dtype]


def _unwritable(dtype: object) -> ArgumentError:
    """Returns the error for an output type that no kernel writes."""
    return ArgumentError(
        f"The output cannot be {dtype}. Pass a float or FP8 out_dtype; int32 is for two plain "
        "int8 operands with nothing fused."
    )


def result_type(
    options: EpilogueOptions, x: Operand, out_scale: Tensor | None
) -> tuple[torch.dtype, Scheme | None]:
    """Returns the output's dtype, and its scheme or None if it is not quantized.

    The output is quantized if there is an `out_scheme`, or an FP8 dtype with an `out_scale`. The
    dtype is then that of the dequantized values: by default that of x, or float32 if x is plain FP8
    or int8.
    """
    dtype = _requested_dtype(options, x)
    dequantized_dtype = x.dtype if x.dtype in WIDE_FLOATS else torch.float32
    if options.out_scheme is not None:
        if options.out_dtype is None:
            return dequantized_dtype, options.out_scheme
        return dtype, options.out_scheme
    if out_scale is not None and dtype in FP8_OUTPUTS:  # FP8 codes under that one scale.
        return dequantized_dtype, Scheme(dtype)
    return dtype, None


def _check_out_scale(out_scale: Tensor, scheme: Scheme | None) -> None:
    """Checks that `out_scale` is one float32, and that the output has a tensor-level scale."""
    if out_scale.dtype != torch.float32 or out_scale.numel() != 1:
        raise ArgumentError(
            f"out_scale is one float32, not {out_scale.dtype} of shape {tuple(out_scale.shape)}."
        )
    has_one_scale = scheme is not None and not scheme.block and not scheme.zero_point
    has_global_scale = scheme is not None and scheme.global_scale
    if not has_one_scale and not has_global_scale:
        raise ArgumentError(
            "out_scale goes with an FP8 out_dtype, or with an out_scheme that has one scale for "
            "the tensor."
        )


def _is_integer_sum(
    options: EpilogueOptions, factors: Sequence[Operand], addends: Mapping[str, Tensor | None]
) -> bool:
    """Returns whether the output is the product of two plain int8 operands, with nothing fused."""
    are_integers = len(factors) == 2 and all([x.dtype == torch.int8 for x in factors])
    has_addends = any([addend is not None for addend in addends.values()])
    return are_integers and not (options.activation or options.amax or has_addends)


def outputs(
    options: EpilogueOptions,
    factors: Sequence[Operand],
    addends: Mapping[str, Tensor | None],
    out_scale: Tensor | None,
    shape: tuple[int, ...],
    memory_format: torch.memory_format = torch.contiguous_format,
) -> list[Output]:
    """Returns the shape and type of the output, and then of the amax if the options ask for one.

    `factors` are the operands that are multiplied, the input first. `addends` maps a name such as
    "bias" to its tensor or None. `shape` and `memory_format` are the output's.

    Raises ArgumentError for an operand, `out_scale` or output of a type that is not supported.
    """
    check_factors(factors)
    for name, addend in addends.items():
        if addend is not None and not is_high_precision(addend):
            raise ArgumentError(
                f"{name} must be a float tensor of 16 bits or more, not {addend.dtype}."
            )

    dtype, scheme = result_type(options, factors[0], out_scale)
    if dtype not in WIDE_FLOATS:  # The only other outputs are plain FP8, and int32 sums of int8.
        is_exact_int32 = dtype == torch.int32 and _is_integer_sum(options, factors, addends)
        is_writable = scheme is None and (dtype in FP8_OUTPUTS or is_exact_int32)
        if not is_writable:
            raise _unwritable(options.out_dtype or factors[0].dtype)
    if out_scale is not None:
        _check_out_scale(out_scale, scheme)

    results = [Output(shape, dtype, memory_format, scheme)]
    if options.amax:
        results.append(Output(shape=(), dtype=torch.float32))
    return results


def is_plain(options: EpilogueOptions, x: Operand) -> bool:
    """Returns whether the options ask for nothing after the product but rounding it.

    That means no activation, no amax, and an output that is neither quantized nor FP8. `x` is the
    operator's input, whose dtype is the output's default.
    """
    if options.activation or options.amax or options.out_scheme is not None:
        return False
    return _requested_dtype(options, x) not in FP8_OUTPUTS


def keeps_rows_apart(options: EpilogueOptions) -> bool:
    """Returns whether no block of the output spans several rows, so that rows can be padded.

    It is false only for an `out_scheme` with 2-D blocks, whose scales would depend on the padding.
    """
    return options.out_scheme is None or len(options.out_scheme.block) < 2


def sum_dtype(factors: Sequence[Operand], output_dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype, float32 or float64, in which a product gets its bias and epilogue."""
    has_doubles = torch.float64 in (compute_dtype(factors), output_dtype)
    # float64 holds the sums of int8 exactly.
    return torch.float64 if has_doubles or output_dtype == torch.int32 else torch.float32


def with_fixed_scale(
    codes: Tensor, scale: Tensor, dtype: torch.dtype, proxy: Tensor | None = None
) -> QuantizedTensor:
    """Returns a QuantizedTensor of these FP8 codes, with a copy of their one scale.

    `dtype` is that of its dequantized values, and `proxy` takes their gradient, if there is one.
    """
    last_axis = max(codes.dim() - 1, 0)
    spec = QuantizedSpec(Scheme(codes.dtype), codes.shape, last_axis, dtype)
    own_scale = scale.detach().reshape(()).clone()
    # Links is where a QuantizedTensor keeps its proxy. A scalar's code is stored as a vector.
    links = None if proxy is None else Links(proxy)
    return assembled(spec, torch.atleast_1d(codes), own_scale, links=links)


def quantized_for_next_product(
    y: Tensor, scheme: Scheme, out_scale: Tensor | None = None
) -> QuantizedTensor:
    """Quantizes a result along its last axis, with its scales swizzled if they can be."""
    swizzle = "rows" if can_swizzle(scheme) else False
    return quantize(y, scheme, scale=out_scale, swizzle=swizzle)


def _amax(y: Tensor) -> Tensor:
    """Returns the largest magnitude in float32, or 0 for an empty tensor."""
    if not y.numel():
        return y.new_zeros((), dtype=torch.float32)
    return y.detach().abs().amax().float()


def _as_output(
    options: EpilogueOptions, y: Tensor, x: Operand, out_scale: Tensor | None
) -> Operand:
    """Returns the finished values `y`, rounded or quantized to the output's type.

    Raises ArgumentError for an FP8 `out_scale` on the CPU that is zero, negative or infinite.
    """
    dtype, scheme = result_type(options, x, out_scale)
    if scheme is None:
        return values_of(y, dtype)
    if out_scale is None or scheme not in FP8_OUTPUT_SCHEMES:  # All but FP8 under a given scale.
        quantized = quantized_for_next_product(y, scheme, out_scale)
        return quantized._with(dtype=dtype)  # The same codes, which now dequantize to `dtype`.
    return _as_fp8_with_scale(y, FP8_OUTPUT_SCHEMES[scheme], out_scale, dtype)


def _as_fp8_with_scale(
    y: Tensor, fp8_dtype: torch.dtype, out_scale: Tensor, dequantized_dtype: torch.dtype
) -> QuantizedTensor:
    """Returns `y` quantized to FP8 under the caller's one scale. Gradients pass on to `y`.

    Raises ArgumentError for a scale on the CPU that is zero, negative or infinite.
    """
    # Reading the scale would wait for a GPU, and a traced tensor has no value to read.
    can_read_scale = out_scale.is_cpu and is_eager(out_scale)
    if can_read_scale and ((out_scale <= 0) | out_scale.isinf()):
        raise ArgumentError(f"out_scale must be positive and finite, not {out_scale.item()}.")
    codes = cast(y * out_scale.reshape(()).reciprocal(), fp8_dtype)
    return with_fixed_scale(codes, out_scale, dequantized_dtype, proxy_for(y))


def finished(
    options: EpilogueOptions,
    y: Tensor,
    x: Operand,
    out_scale: Tensor | None,
    residual: Tensor | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> list[Operand]:
    """Applies the epilogue to `y`, the product plus its bias. Returns the output and any amax.

    `x` is the operator's input, whose dtype is the output's default.
    """
    if options.activation:
        y = ACTIVATIONS[options.activation](y)
    if residual is not None:
        y = y + residual
    output = _as_output(options, in_format(y, memory_format), x, out_scale)
    return [output, _amax(y)] if options.amax else [output]


def through_activation(name: str, grad: Tensor, x: Tensor) -> Tensor:
    """Returns the gradient of an activation's input `x`, from that of its output."""
    if name == "relu":
        return grad.masked_fill(x <= 0, 0)
    if name == "silu":
        gate = x.sigmoid()  # silu(x) is x * gate, and the derivative of gate is gate * (1 - gate).
        return grad * gate * (1 + x * (1 - gate))
    approximation = "tanh" if name == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximation)
