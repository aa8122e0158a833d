"""rms_norm and layer_norm, over the last axis, with a residual before and quantizing after."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import buckets, epilogue
from dtype_bridge.graphs.ops.arithmetic import Arithmetic
from dtype_bridge.graphs.ops.epilogue import Epilogue
from dtype_bridge.graphs.ops.operands import Operand, is_high_precision, name_of, values_of
from dtype_bridge.graphs.ops.operator import Call, Operator, Output
from dtype_bridge.graphs.ops.parts import OutputAxis, Part, leading_axes, parts_along
from dtype_bridge.tensors.schemes import Scheme, as_scheme
from dtype_bridge.tensors.storage import check_tensor, format_of

NormOperands = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
_X, _RESIDUAL = 0, 3  # Places among the operands.


class NormOptions(NamedTuple):
    out_dtype: str | None
    out_scheme: Scheme | None
    eps: float


def is_quantized_by_rows(scheme: Scheme, has_out_scale: bool) -> bool:
    """Returns whether a kernel can quantize each row to this scheme without seeing other rows.

    The elements also have to be of 4 or 8 bits, with no zero point.
    """
    # One scale for the whole tensor: on top of block scales as in NVFP4, or in place of them.
    has_tensor_scale = scheme.global_scale or not scheme.block
    # Such a scale depends on all rows unless `out_scale` fixes it. So it takes both, or neither.
    is_tensor_scale_known = has_tensor_scale == has_out_scale
    has_tiles = len(scheme.block) >= 2  # A 2-D block spans several rows.
    fills_bytes = format_of(scheme.element).bits in (4, 8)
    return is_tensor_scale_known and fills_bytes and not has_tiles and not scheme.zero_point


def quantized_result(
    options: NormOptions, y: Tensor, dtype: torch.dtype, out_scale: Tensor | None
) -> Operand:
    """Returns the norm `y` rounded to `dtype`, or quantized if the options have an `out_scheme`.

    `y` is in float32 or wider. A quantized result dequantizes to `dtype`.
    """
    scheme = options.out_scheme
    if scheme is None:
        return values_of(y, dtype)
    quantized = epilogue.quantized_for_next_product(y.contiguous(), scheme, out_scale)
    return quantized._with(dtype=dtype)  # The same codes, which now dequantize to `dtype`.


def _check_operands_fit(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> None:
    """Raises ArgumentError unless x is a float [..., width] that the other operands fit.

    The weight and the bias are [width], and the residual has the shape and dtype of x.
    """
    if not is_high_precision(x) or not x.dim():
        raise ArgumentError(
            f"x is a float tensor of 16 bits or more with an axis to normalize, not "
            f"{name_of(x)}{list(x.shape)}."
        )
    for name, vector in ("weight", weight), ("bias", bias):
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ArgumentError(f"{name} has shape {tuple(vector.shape)}, not ({x.shape[-1]},).")
    if residual is not None and (residual.shape != x.shape or residual.dtype != x.dtype):
        raise ArgumentError(
            f"residual is {name_of(residual)}{list(residual.shape)}, and has to be "
            f"{name_of(x)}{list(x.shape)} as x is."
        )


class RmsNorm(Operator[NormOptions, NormOperands]):
    name = "rms_norm"
    options_type = NormOptions
    operand_names = "x", "weight", "bias", "residual", "out_scale"
    weight_names = ()
    summands = _X, _RESIDUAL
    centers: ClassVar[bool] = False  # Whether each row's mean is subtracted first.

    def check_types(self, operands: NormOperands) -> None:
        """Checks that every operand is a plain tensor or absent. Not even x may be quantized."""
        check_tensor(operands[_X], "x")
        super().check_types(operands)

    def outputs(self, options: NormOptions, operands: NormOperands) -> list[Output]:
        """Checks the types and shapes. Returns the norm, and with a residual, the total too.

        The total is x + residual, which is what gets normalized.
        """
        x, weight, bias, residual, out_scale = operands
        _check_operands_fit(x, weight, bias, residual)
        output_options = Epilogue(out_dtype=options.out_dtype, out_scheme=options.out_scheme)
        vectors = {"weight": weight, "bias": bias}
        # `epilogue.outputs` checks that both vectors are floats of 16 bits or more. It returns one
        # output, since these options ask for no amax.
        (output,) = epilogue.outputs(output_options, [x], vectors, out_scale, tuple(x.shape))
        if residual is None:
            return [output]
        total = Output(tuple(x.shape), x.dtype)
        return [output, total]

    def compute(
        self, options: NormOptions, operands: NormOperands, arithmetic: Arithmetic
    ) -> list[Operand]:
        """Returns the norm, computed in float32 or wider, and with a residual, the total too."""
        x, weight, bias, residual, out_scale = operands
        out_dtype = x.dtype
        if options.out_dtype:  # It is a name, which `outputs` checks and turns into a dtype.
            out_dtype = self.outputs(options, operands)[0].dtype
        # The total is rounded to the dtype of x before it is normalized, as it is also returned.
        total = x if residual is None else (x + residual).contiguous()
        values = total.to(torch.promote_types(x.dtype, torch.float32))
        normalize = functional.layer_norm if self.centers else functional.rms_norm
        y = normalize(values, values.shape[-1:], eps=options.eps).contiguous()
        if weight is not None:
            y = y * weight.to(y.dtype)
        if bias is not None:
            y = y + bias.to(y.dtype)
        result = quantized_result(options, y, out_dtype, out_scale)
        return [result] if residual is None else [result, total]

    def row_operands(self, options: NormOptions, operands: NormOperands) -> tuple[int, ...]:
        """Returns the indexes of the operands whose rows may be padded: x and any residual."""
        return (_X,) if operands[_RESIDUAL] is None else (_X, _RESIDUAL)

    def padded(self, options: NormOptions, operands: NormOperands) -> NormOperands:
        """Pads the rows of x and any residual to the next size that a kernel is built for."""
        return buckets.all_with_rows(operands, self.row_operands(options, operands))

    def fixed_sizes(self, operands: NormOperands) -> list[tuple[int, ...]]:
        """Returns the width of a row."""
        x, *_ = operands
        return [tuple(x.shape[-1:])]

    def parts(self, options: NormOptions, operands: NormOperands) -> Iterator[Part]:
        """Yields a few ranges of whole rows of the output, each with the operands that give it.

        A new kernel is checked on these. A row is never cut, since its norm needs all of it.
        """
        x, *_ = operands
        axes = leading_axes(x.shape, places=self.row_operands(options, operands))
        whole_row = OutputAxis(x.shape[-1], width=x.shape[-1], operand_axes={})
        return parts_along(options, operands, [*axes, whole_row], across=0)


class LayerNorm(RmsNorm):
    name = "layer_norm"
    centers = True


RMS_NORM = RmsNorm()
LAYER_NORM = LayerNorm()


def norm_call(
    operator: RmsNorm,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None,
    out_scheme: object,
    out_scale: Tensor | float | None,
    route: str | None,
    bias: Tensor | None = None,
) -> Call:
    """Checks `eps`, and returns the Call of an `rms_norm` or a `layer_norm`."""
    if not isinstance(eps, Real | torch.SymFloat) or not 0 <= float(eps) < math.inf:
        raise ArgumentError(f"eps is a finite number from 0 up, not {eps!r:.80}.")
    scheme = None if out_scheme is None else as_scheme(out_scheme)
    operands = x, weight, bias, residual, epilogue.as_scale(out_scale, x)
    options = NormOptions(out_dtype=None, out_scheme=scheme, eps=float(eps))
    return Call(operator, options, operands, route)
