"""The calls that `dtype-bridge selftest` makes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.testing import formulas

_ROWS = 200
_COLUMNS = 512  # The output features of a linear layer.
_DEPTH = 1024  # Its input features.
_USUAL_SCHEMES = "bf16", "fp8_row", "mxfp8", "nvfp4"
_EXPERT_ENDS = [31, 31, 32, 160, 160, 161, 190, 197]  # Some have no rows, and three rows no expert.
# Relative errors that are no fault. Operands and results are rounded to bfloat16, FP8 attention
# rounds its probabilities and its output to FP8, and a quantized output is rounded to its scheme.
_BFLOAT16_ERROR = 0.012
_FP8_ATTENTION_ERROR = 0.06
_OUTPUT_ERRORS = {"mxfp8": 0.04, "nvfp4": 0.12}


class Case(NamedTuple):
    """A call of one of our operators, and the formula in plain torch that it has to match."""

    operator: Callable[..., Any]
    formula: Callable[..., Tensor]
    arguments: dict[str, Any]  # Of both, on the CPU.
    allowed: float = _BFLOAT16_ERROR  # The largest relative error.
    out_scheme: str | None = None
    in_torch: Callable[..., Tensor] | None = None  # What is timed, if it is not `formula`.


_TitledCase = tuple[str, Callable[[], Case]]  # A title, and the function that builds the case.


def random_values(*shape: int, size: float = 1.0) -> Tensor:
    """Returns seeded bfloat16 values that vary along both last axes, so a misplaced scale shows.

    `size` multiplies them all. The seed follows from the shape and the size.
    """
    generator = torch.Generator("cpu").manual_seed(sum(shape) + int(1000 * size))
    options: dict[str, Any] = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
    by_row = 0.5 + torch.rand(*shape[:-1], 1, **options)
    # A slow wave from 0.5 to 1.5, whose period of about 145 columns is no multiple of a block.
    by_column = 1 + torch.arange(shape[-1], dtype=torch.float32, device="cpu").div(23).sin() / 2
    return (torch.randn(shape, **options) * by_row * by_column * size).bfloat16()


def _operand(scheme: str, *shape: int, size: float = 1.0, **options: Any) -> Operand:
    """Returns `random_values` quantized to a scheme, or as they are for "bf16"."""
    values = random_values(*shape, size=size)
    return values if scheme == "bf16" else db.quantize(values, scheme, **options)


def _linear(rows: int, x_scheme: str, w_scheme: str, out_scheme: str | None = None) -> Case:
    """Returns a linear layer with a bias, given the schemes of its input and of its weight."""
    x = _operand(x_scheme, rows, _DEPTH)
    w = _operand(w_scheme, _COLUMNS, _DEPTH, size=0.03)  # `size` is the values' magnitude.
    arguments = {"x": x, "w": w, "bias": random_values(_COLUMNS)}
    allowed = _BFLOAT16_ERROR if out_scheme is None else _OUTPUT_ERRORS[out_scheme]
    return Case(db.linear, formulas.linear, arguments, allowed, out_scheme)


def _fused_linear(scheme: str) -> Case:
    """Returns a linear layer with a bias, a GELU and a residual."""
    case = _linear(_ROWS, scheme, scheme)
    case.arguments.update(activation="gelu", residual=random_values(_ROWS, _COLUMNS, size=0.5))
    return case


def _gated_linear(scheme: str) -> Case:
    # The seed depends on the magnitude `size`, so two magnitudes give two different weights.
    gate = _operand(scheme, _COLUMNS, _DEPTH, size=0.03)
    up = _operand(scheme, _COLUMNS, _DEPTH, size=0.04)
    arguments = {"x": _operand(scheme, _ROWS, _DEPTH), "gate": gate, "up": up}
    return Case(db.gated_linear, formulas.gated_linear, arguments)


def _grouped_mm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    return functional.grouped_mm(x, w.mT, offs=offsets)


def _experts(x_scheme: str, w_scheme: str) -> Case:
    """Returns a layer of experts, each with a 128 x 256 weight that is quantized on its own."""
    w = _operand(w_scheme, len(_EXPERT_ENDS), 128, 256, size=0.06, batch_dims=1)
    offsets = torch.tensor(_EXPERT_ENDS, dtype=torch.int32, device="cpu")
    arguments = {"x": _operand(x_scheme, _ROWS, 256), "w": w, "offsets": offsets}
    return Case(db.grouped_linear, formulas.grouped_linear, arguments, in_torch=_grouped_mm)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def _attention(scheme: str, queries: int, keys: int) -> Case:
    """Returns attention with 8 query heads on 2 KV heads. It is causal if the lengths are equal."""
    # The shapes are [batch, heads, sequence, head size]. `size` scales the values and changes their
    # seed, so k and v differ. v is quantized along the keys, which its product sums over.
    arguments = {
        "q": _operand(scheme, 1, 8, queries, 128),
        "k": _operand(scheme, 1, 2, keys, 128, size=0.9),
        "v": _operand(scheme, 1, 2, keys, 128, size=1.1, axis=-2),
        "is_causal": queries == keys,
    }
    allowed = _BFLOAT16_ERROR if scheme == "bf16" else _FP8_ATTENTION_ERROR
    return Case(db.attention, formulas.attention, arguments, allowed, in_torch=_sdpa)


def _windowed_attention(scheme: str) -> Case:
    """Returns causal attention with a window, a softcap and sinks. Only k and v have `scheme`."""
    arguments = {
        "q": _operand("bf16", 1, 4, _ROWS, 64),
        "k": _operand(scheme, 1, 2, _ROWS, 64, size=0.9),
        "v": _operand(scheme, 1, 2, _ROWS, 64, size=1.1),
        "is_causal": True,
        "window": 70,
        "softcap": 2.0,
        "sinks": random_values(4),
    }
    return Case(db.attention, formulas.attention, arguments)


def _convolution(operator: Callable[..., Any], formula: Callable[..., Tensor], scheme: str) -> Case:
    """Returns a 3 x 3 convolution with a bias and a ReLU. `operator` may be the transposed one."""
    x = _operand(scheme, 4, 64, 14, 14)
    w = _operand(scheme, 64, 64, 3, 3, size=0.04)
    arguments = {"x": x, "w": w, "bias": random_values(64), "padding": 1, "activation": "relu"}
    return Case(operator, formula, arguments)


def _batched_matmul() -> Case:
    arguments = {"a": random_values(4, _ROWS, 256), "b": random_values(4, 256, 256)}
    return Case(db.matmul, lambda a, b: a @ b, arguments)


def _linear_cases() -> Iterator[_TitledCase]:
    """Yields the cases of linear, gated and grouped layers.

    A title such as "bf16 x nvfp4" has the input's scheme, and then the weight's.
    """
    for scheme in ("bf16", *PRESETS):  # `PRESETS` has every named scheme.
        # Inputs in groups of 1 x 128 go with weights in blocks of 128 x 128.
        w_scheme = "fp8_block" if scheme == "fp8_group" else scheme
        yield f"{scheme} x {w_scheme}", partial(_linear, _ROWS, x_scheme=scheme, w_scheme=w_scheme)
    for scheme in PRESETS:
        yield f"bf16 x {scheme}, one row", partial(_linear, 1, x_scheme="bf16", w_scheme=scheme)
    for scheme in _USUAL_SCHEMES:
        yield f"{scheme}, gelu and residual", partial(_fused_linear, scheme)
        yield scheme, partial(_gated_linear, scheme)
        yield scheme, partial(_experts, x_scheme=scheme, w_scheme=scheme)
    yield "bf16 x nvfp4", partial(_experts, x_scheme="bf16", w_scheme="nvfp4")
    for scheme in _OUTPUT_ERRORS:
        yield f"{scheme} in and out", partial(_linear, _ROWS, scheme, scheme, out_scheme=scheme)


def _attention_cases() -> Iterator[_TitledCase]:
    for scheme in ("bf16", "fp8", "mxfp8"):
        yield f"{scheme}, causal", partial(_attention, scheme, queries=_ROWS, keys=_ROWS)
        yield f"{scheme}, one query", partial(_attention, scheme, queries=1, keys=300)
        yield f"{scheme}, 8,192 keys", partial(_attention, scheme, queries=1, keys=8192)
    for scheme in ("bf16", "fp8_row"):
        yield f"{scheme}, window, softcap and sinks", partial(_windowed_attention, scheme)


def _convolution_cases() -> Iterator[_TitledCase]:
    for scheme in ("bf16", "fp8", "int8"):
        yield scheme, partial(_convolution, db.conv, formulas.conv, scheme)
    yield "bf16", partial(_convolution, db.conv_transpose, formulas.conv_transpose, "bf16")


def operator_cases() -> Iterator[_TitledCase]:
    """Yields each case's title, and a function that builds the case when its turn comes."""
    yield from _linear_cases()
    yield from _attention_cases()
    yield from _convolution_cases()
    yield "bf16, batched", _batched_matmul
