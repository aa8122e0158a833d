"""A product's epilogue (activation, residual, amax and output type), in torch and in cuDNN."""

import functools
import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.ops.operator import (
    Operand,
    Operands,
    Output,
    compute_dtype,
    element_of,
    is_wide,
    widened,
)
from dtype_bridge.graphs.routes.cudnn.description import (
    Description,
    Member,
    Port,
    Written,
    dense_port,
)
from dtype_bridge.graphs.routes.cudnn.staging import Staged
from dtype_bridge.graphs.runtime.route import Fusion
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.gradients import proxy_for
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import Links, assembled
from dtype_bridge.tensors.schemes import PRESETS, Scheme, as_scheme
from dtype_bridge.tensors.storage import TORCH_DTYPES, WIDE_FLOATS, format_of, holder
from dtype_bridge.tensors.swizzle import padded_grid

FP8_OUTPUTS = (torch.float8_e4m3fn, torch.float8_e5m2)
_ALL_FP8 = frozenset(dtype for name, dtype in TORCH_DTYPES.items() if format_of(name).is_fp8)
_FP8_SCHEMES = {Scheme(dtype): dtype for dtype in FP8_OUTPUTS}
_FUSED_SCHEMES = [PRESETS[name] for name in ("mxfp8", "mxfp4", "nvfp4")]
# name -> torch's function, and cuDNN's node
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], str]] = {
    "relu": (functional.relu, "relu"),
    "gelu": (functional.gelu, "gelu"),
    "gelu_tanh": (functools.partial(functional.gelu, approximate="tanh"), "gelu_approx_tanh"),
    "silu": (functional.silu, "swish"),
}


class Epilogue(NamedTuple):
    activation: str | None = None
    out_dtype: str | None = None
    out_scheme: Scheme | None = None
    amax: bool = False


NOTHING = Epilogue()


def epilogue_of(activation: Any, out_dtype: object, out_scheme: object, amax: object) -> Epilogue:
    """From the arguments as users write them."""
    if activation is None and out_dtype is None and out_scheme is None and not amax:
        return NOTHING
    if activation is not None:
        name = activation.strip().lower() if isinstance(activation, str) else None
        if name not in ACTIVATIONS:
            raise ArgumentError(f"activation is one of {list(ACTIVATIONS)}, not {activation!r}.")
        activation = name
    dtype = None if out_dtype is None else format_of(out_dtype).name
    return Epilogue(
        activation, dtype, None if out_scheme is None else as_scheme(out_scheme), bool(amax)
    )


def unclipped_dtype(out_dtype: object, x: object, w: object, out_scale: object) -> object:
    """Returns `out_dtype`, or its default for a plain FP8 input, whose own dtype would saturate."""
    if out_dtype is not None or out_scale is not None or getattr(x, "dtype", None) not in _ALL_FP8:
        return out_dtype
    weight_dtype = getattr(w, "dtype", None)
    return weight_dtype if weight_dtype in WIDE_FLOATS else torch.bfloat16


def as_scale(out_scale: Any, like: Any) -> Any:
    if out_scale is None or isinstance(out_scale, Tensor):
        return out_scale
    if not isinstance(out_scale, Real) or not 0 < float(out_scale) < math.inf:
        raise ArgumentError(f"out_scale must be positive and finite, but is {out_scale!r}.")
    return torch.full(
        (), float(out_scale), dtype=torch.float32, device=getattr(like, "device", None)
    )


def check_factors(factors: list[Operand]) -> None:
    for operand in factors:
        record = element_of(operand)
        if isinstance(operand, Tensor) and not (
            is_wide(operand) or record.is_fp8 or record.name == "int8"
        ):
            raise ArgumentError(
                f"A plain operand is float, FP8 or int8, not {operand.dtype}. "
                "Wrap other codes with their scales in a QuantizedTensor."
            )
    wide = [x.dtype for x in factors if is_wide(x)]
    for dtype in wide:
        if dtype != wide[0]:
            raise ArgumentError(f"The operands are {wide[0]} and {dtype}. Cast one to the other.")


def result_type(
    options: Any, first: Operand, out_scale: Tensor | None
) -> tuple[Any, Scheme | None]:
    """The output's dtype, and its scheme if it is quantized."""
    default = torch.int32 if first.dtype == torch.int8 else first.dtype
    dtype = default if options.out_dtype is None else TORCH_DTYPES.get(options.out_dtype)
    wide = first.dtype if first.dtype in WIDE_FLOATS else torch.float32
    if options.out_scheme is not None:
        return wide if options.out_dtype is None else dtype, options.out_scheme
    return (
        (wide, Scheme(dtype)) if out_scale is not None and dtype in FP8_OUTPUTS else (dtype, None)
    )


def _check_out_scale(out_scale: Tensor, scheme: Scheme | None) -> None:
    if out_scale.dtype != torch.float32 or out_scale.numel() != 1:
        raise ArgumentError(
            f"out_scale is one float32, not {out_scale.dtype} of shape {tuple(out_scale.shape)}."
        )
    if not scheme or not (scheme.global_scale or not (scheme.block or scheme.zero_point)):
        raise ArgumentError(
            "out_scale goes with an FP8 out_dtype, or with an out_scheme that has one scale for "
            "the tensor."
        )


def outputs(
    options: Any, factors: list[Operand], addends: dict[str, Tensor | None],
    out_scale: Tensor | None,
    shape: tuple[int, ...], memory_format: torch.memory_format = torch.contiguous_format,
) -> list[Output]:  # fmt: skip
    """Checks the types. `addends` are the bias and the like, by name."""
    check_factors(factors)
    for name, addend in addends.items():
        if addend is not None and not is_wide(addend):
            raise ArgumentError(
                f"{name} must be a float tensor of 16 bits or more, not {addend.dtype}."
            )
    dtype, scheme = result_type(options, factors[0], out_scale)
    integers = len(factors) == 2 and factors[0].dtype == factors[1].dtype == torch.int8
    bare = integers and not (
        options.activation or options.amax or any([x is not None for x in addends.values()])
    )
    if dtype not in WIDE_FLOATS and (
        scheme or not (dtype in FP8_OUTPUTS or (dtype == torch.int32 and bare))
    ):
        raise ArgumentError(
            f"The output cannot be {options.out_dtype or factors[0].dtype}. Pass a float or FP8 "
            "out_dtype; int32 is for two plain int8 operands with nothing fused."
        )
    if out_scale is not None:
        _check_out_scale(out_scale, scheme)
    amax = [Output((), torch.float32)] if options.amax else []
    return [Output(shape, dtype, memory_format, scheme), *amax]


def is_plain(options: Any, first: Operand) -> bool:
    """Whether the sum is only rounded to a wide float or to int32."""
    narrow = options.out_scheme or result_type(options, first, None)[0] in FP8_OUTPUTS
    return not (options.activation or options.amax or narrow)


def keeps_rows_apart(options: Any) -> bool:
    """A tile of the output would mix rows, and so would depend on those that pad them."""
    return options.out_scheme is None or len(options.out_scheme.block) < 2


def sum_dtype(factors: list[Operand], output_dtype: torch.dtype) -> torch.dtype:
    """What a product is kept in while torch finishes it."""
    doubles = torch.float64 in (compute_dtype(factors), output_dtype)
    return torch.float64 if doubles or output_dtype == torch.int32 else torch.float32


def _with_fixed_scale(
    codes: Tensor, out_scale: Tensor, dtype: torch.dtype, proxy: Tensor | None = None
) -> Operand:
    scale, facts = (
        out_scale.detach().reshape(()).clone(),
        (codes.shape, max(codes.dim() - 1, 0), dtype, False),
    )
    links = None if proxy is None else Links(proxy)
    return assembled(torch.atleast_1d(codes), scale, None, None, Scheme(codes.dtype), *facts, links)


def finished(
    options: Any, y: Tensor, first: Operand, out_scale: Tensor | None,
    residual: Tensor | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> list[Operand]:  # fmt: skip
    """From the product and its bias to the output, followed by its amax if that was asked for."""
    if options.activation:
        y = ACTIVATIONS[options.activation][0](y)
    if residual is not None:
        y = y + residual
    extras = []
    if options.amax:
        extras = [
            y.detach().abs().amax().float() if y.numel() else y.new_zeros((), dtype=torch.float32)
        ]
    y = y.contiguous(memory_format=memory_format)
    dtype, scheme = result_type(options, first, out_scale)
    if scheme is None:
        return [widened(y, dtype), *extras]
    if out_scale is not None and scheme in _FP8_SCHEMES:
        # On other devices, looking would mean waiting.
        if out_scale.is_cpu and is_eager(out_scale) and (out_scale <= 0) | out_scale.isinf():
            raise ArgumentError(f"out_scale must be positive and finite, not {out_scale.item()}.")
        codes = cast(y * out_scale.reshape(()).reciprocal(), _FP8_SCHEMES[scheme])
        return [_with_fixed_scale(codes, out_scale, dtype, proxy_for(y)), *extras]
    q = quantize(y, scheme, scale=out_scale, swizzle="rows" if can_swizzle(scheme) else False)
    return [q._with(dtype=dtype), *extras]


def through_activation(name: str, grad: Tensor, x: Tensor) -> Tensor:
    if name == "relu":
        return grad.masked_fill(x <= 0, 0)
    if name == "silu":
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))
    form = "tanh" if name == "gelu_tanh" else "none"
    result: Tensor = torch.ops.aten.gelu_backward(grad, x, approximate=form)
    return result


def activated(graph: Description, options: Any, value: str) -> str:
    if options.activation:
        value = graph.node(ACTIVATIONS[options.activation][1], value)
    # cuBLASLt would match a graph that ends in gelu, and compute the tanh form.
    return graph.node("identity", value) if options.activation == "gelu" else value


def _can_fuse(output: Output, out_scale: Tensor | None, card: int) -> bool:
    """A tensor-level scale that is not given can be found only once the whole result is there."""
    if output.scheme is None or output.scheme in _FP8_SCHEMES:
        return output.scheme is None or out_scale is not None
    whole_blocks = len(output.shape) > 1 and output.shape[-1] % 32 == 0
    known = out_scale is not None or not output.scheme.global_scale
    return output.scheme in _FUSED_SCHEMES and card >= 1000 and whole_blocks and known


def _write_blocks(
    graph: Description, value: str, port: Port, output: Output, out_scale: Staged
) -> None:
    scheme: Any = output.scheme
    element, record, (block,) = format_of(scheme.element), format_of(scheme.scale), scheme.block
    if scheme.global_scale:
        value = graph.node(
            "mul", value, graph.scalar("1/out_scale", out_scale.then(torch.reciprocal), 3)
        )
    _, rows, columns = port.shape
    grid = padded_grid(rows, columns // block)
    ports = (
        port._replace(dtype=element.name),
        dense_port("out.scale", record.name, (1, *grid), True),
    )
    codes, scales = graph.call("block_scale_quantize", [value], ports, block_size=block, axis=2)
    graph.outputs[:0] = [
        Written(
            ports[0], codes, (*output.shape[:-1], columns * element.bits // 8), holder(element)
        ),
        # The next product reads the scales that pad K, and one NaN among them would spoil its sums.
        Written(
            ports[1], scales, (math.prod(grid),), holder(record), zeroed=grid[1] * block != columns
        ),
    ]

    def assemble(buffers: list[Any], operands: Operands) -> list[Operand]:
        second = (
            out_scale.value(operands).detach().reshape(()).clone() if scheme.global_scale else None
        )
        facts = torch.Size(output.shape), len(output.shape) - 1, output.dtype, True
        return [assembled(*buffers[:2], second, None, scheme, *facts), *buffers[2:]]

    graph.then(assemble)


def bare(factors: list[Operand], output: Output) -> tuple[Epilogue, Output]:
    """What `conclude` takes for a sum that torch finishes."""
    return NOTHING, Output(output.shape, sum_dtype(factors, torch.float32))


def conclude(
    graph: Description, value: str, port: Port, options: Any, output: Output, out_scale: Any
) -> None:
    """Adds the outputs. `port` is the layout of the first."""
    rank, dtype = len(port.shape), _FP8_SCHEMES.get(output.scheme, output.dtype)  # type: ignore[arg-type]
    # cuBLASLt writes FP8 only together with its amax, taken before the scale.
    if options.amax or (dtype in FP8_OUTPUTS and graph.product is not None):
        result = dense_port("amax", "float32", (1,) * rank)
        (amax,) = graph.call("reduction", [value], [result], mode=Member("reduction_mode", "AMAX"))
        # cuDNN takes the maximum with what is there.
        graph.outputs.append(Written(result, amax, (), torch.float32, zeroed=True))
    if output.scheme in _FUSED_SCHEMES:
        return _write_blocks(graph, value, port, output, out_scale)
    if dtype in FP8_OUTPUTS:
        factor = None if out_scale.sample is None else out_scale.then(torch.reciprocal)
        value = graph.node("mul", value, graph.scalar("1/out_scale", factor, rank))
    elif graph.outputs:  # A node's result is not both an output and the input of another.
        value = graph.node("identity", value)
    port = port._replace(dtype=format_of(dtype).name)
    graph.outputs.insert(0, Written(port, value, output.shape, dtype, output.memory_format))
    if len(graph.outputs) > 1 + options.amax:
        graph.then(lambda buffers, operands: buffers[:1])
    if output.scheme is not None:
        graph.then(
            lambda b, operands: [
                _with_fixed_scale(b[0], out_scale.value(operands), output.dtype),
                *b[1:],
            ]
        )
    return None


def forms(
    options: Any, factors: list[Operand], addends: list[Tensor | None], out_scale: Tensor | None,
    output: Output, card: int, lower: Callable[[bool], Iterator[Description]],
    finish: Callable[[Tensor, Operands], list[Operand]],
) -> Iterator[Description]:  # fmt: skip
    """An operator's forms with the epilogue fused, and then those that leave it to `finish`.

    `lower(fused)` gives them. Unfused, they compute the bare sum in `sum_dtype`.
    """
    # A float64 result of narrower operands, or a float64 bias, is torch's to compute.
    dtypes = {output.dtype, *[x.dtype for x in addends if x is not None]}
    fusible = _can_fuse(output, out_scale, card)
    if fusible and (torch.float64 not in dtypes or compute_dtype(factors) == torch.float64):
        yield from lower(True)
    same = output.dtype == sum_dtype(factors, torch.float32) and not any(
        x is not None for x in addends
    )
    if output.dtype == torch.int32 or (same and is_plain(options, factors[0])):
        return
    for graph in lower(False):
        graph.name, graph.fusion = f"{graph.name}, finished by torch", Fusion.PRODUCTS
        if output.scheme is not None:
            graph.reason += " The result is quantized afterwards."
            if card >= 1000 and output.scheme.scale == DataType.FLOAT8_E4M3FN and out_scale is None:
                graph.reason += " With its global scale as out_scale=, that would be fused."
        graph.then(lambda results, operands: finish(results[0], operands))
        yield graph
