"""The route through torch's operators. It takes any problem, and needs no compile."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.buckets import as_matrix, has_rows, with_rows
from dtype_bridge.graphs.ops.operator import (
    Arithmetic,
    Operand,
    Product,
    accumulator,
    compute_dtype,
    element_of,
    expert_ends,
    is_wide,
    name_of,
    reference_arithmetic,
    widened,
    zero_unrouted_rows,
)
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import (
    Fusion,
    Kernel,
    Offer,
    Widening,
    computed_with,
    fusion_of,
    why_emulated,
)
from dtype_bridge.tensors.interop import scaled_mm
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.views import shapes

NAME = "torch"
_UNCOMPILED = "This rests on torch's documentation, not on a compiled kernel."
_HALVES = torch.bfloat16, torch.float16
# scaled_mm's recipe and the elements' bits -> the compute capabilities that torch runs it on
_SCALED_MM_CARDS = {
    ("TensorWise", 8): range(890, 1300),
    ("RowWise", 8): range(890, 1300),
    ("BlockWise1x128", 8): range(900, 1000),
    ("BlockWise128x128", 8): range(900, 1000),
    ("BlockWise1x32", 8): range(1000, 1300),
    ("BlockWise1x32", 4): range(1000, 1100),
    ("BlockWise1x16", 4): range(1000, 1300),
}
Multiply = Callable[..., Tensor]


def _finished(y: Tensor, x: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = widened(y if bias is None else y + bias, dtype)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)


def _plain(tensor: Tensor) -> Tensor:
    """Aligned and row-major. torch checks even the stride of an axis of size 1."""
    return scaled_mm.row_major(tensor.flatten(0, -2)).view(tensor.shape)


def _dense(dtype: torch.dtype) -> Multiply:
    """In `dtype`, to which narrow operands are widened first."""

    def multiply(x: Any, w: Any, offsets: Any, bias: Any, out_dtype: torch.dtype) -> Tensor:
        x, w = widened(x, dtype), widened(w, dtype)
        if offsets is not None:
            offsets = expert_ends(offsets, len(x))
            y = functional.grouped_mm(_plain(x), _plain(w).mT, offs=offsets)
            return _finished(zero_unrouted_rows(y, offsets), x, bias, out_dtype)
        if out_dtype == dtype and (bias is None or bias.dtype == dtype):
            return functional.linear(x, w, bias)
        if dtype in _HALVES:
            return _finished(torch.mm(as_matrix(x), w.mT, torch.float32), x, bias, out_dtype)
        return _finished(as_matrix(x) @ w.mT, x, bias, out_dtype)

    return multiply


def _with_scale(x: Operand) -> Any:
    if isinstance(x, QuantizedTensor):
        return x
    facts = Scheme(x.dtype), x.shape, x.ndim - 1, torch.bfloat16, False
    return assembled(x, x.new_ones((), dtype=torch.float32), None, None, *facts)


def _scaled(recipes: tuple[str, str], written: torch.dtype, is_whole: bool) -> Multiply:
    """The kernel writes `written`. If it `is_whole`, it also takes the bias and global scales."""

    def multiply(x: Any, w: Any, offsets: None, bias: Any, dtype: torch.dtype) -> Tensor:
        left, right = as_matrix(_with_scale(x)), _with_scale(w)
        count = left.shape[0]
        if count % 4 and "128" in recipes[0]:  # cuBLASLt reads these scales four rows at a time.
            (left,) = with_rows((left,), (0,), count + -count % 4)
        global_scales, own_bias = [], None
        if not is_whole:
            global_scales = [q.global_scale for q in (left, right) if q.global_scale is not None]
            left, right = left._with(global_scale=None), right._with(global_scale=None)
        elif bias is not None:
            own_bias, bias = scaled_mm.aligned_vector(bias), None
        arguments = scaled_mm.arguments(left, right, recipes)
        y = functional.scaled_mm(**arguments, bias=own_bias, output_dtype=written)
        for scale in global_scales:
            y *= scale
        return _finished(y if len(y) == count else y[:count], x, bias, dtype)

    return multiply


def _grouped_rows(x: Any, w: Any, offsets: Tensor, bias: Any, dtype: torch.dtype) -> Tensor:
    """FP8 experts with a scale for each row of both operands."""
    offsets, by_row = expert_ends(offsets, x.shape[0]), scaled_mm.Scaling.RowWise
    scales = [scaled_mm.aligned_vector(q.scale).view(q.shape[:-1]) for q in (x, w)]
    y = functional.scaled_grouped_mm(  # type: ignore[attr-defined]
        _plain(x.data), _plain(w.data).mT, scales[0], by_row, scales[1], by_row, offs=offsets
    )
    return _finished(zero_unrouted_rows(y, offsets), x, bias, dtype)


def _integers(x: Any, w: Any, offsets: None, bias: Any, dtype: torch.dtype) -> Tensor:
    rows = as_matrix(x)
    # The operator takes more than 16 rows.
    codes = rows.data if isinstance(x, QuantizedTensor) else rows
    (codes,) = with_rows((codes,), (0,), max(len(codes), 32))
    y = torch._int_mm(_plain(codes), _plain(w.data if isinstance(w, QuantizedTensor) else w).mT)
    y = y[: rows.shape[0]]
    if isinstance(rows, QuantizedTensor):
        y = y * rows.scale
    if isinstance(w, QuantizedTensor):
        y = y * w.scale.reshape(-1)
    return _finished(y, x, bias, dtype)


def _is_scaled_by_row(x: Operand, element: str, by_tensor_too: bool = True) -> bool:
    if not isinstance(x, QuantizedTensor):
        return by_tensor_too and element_of(x).name == element
    by_row = x.scheme == Scheme(element, -1) and x.axis == x.ndim - 1
    return by_row or (by_tensor_too and x.scheme == Scheme(element) and not x.batch_dims)


def _takes_experts(product: Product, card: int, multiple: int) -> bool:
    """On other cards torch loops over the experts, and waits for the offsets to do so."""
    experts, *sizes = product.w.shape
    return card // 100 in (9, 10) and experts < 1024 and not any(size % multiple for size in sizes)


def _native(product: Product, card: int, dtype: torch.dtype) -> tuple[Multiply, bool] | None:
    """How torch multiplies these as they are, and whether it does so in one kernel."""
    x, w, offsets, bias = product
    columns, depth = w.shape[-2:]
    if offsets is not None:
        if (
            is_wide(x)
            and is_wide(w)
            and x.dtype == torch.bfloat16
            and _takes_experts(product, card, 8)
        ):
            return _dense(x.dtype), dtype == torch.bfloat16
        by_row = all(_is_scaled_by_row(q, "float8_e4m3fn", False) for q in (x, w))
        dense = by_row and all(
            q.data.is_contiguous() and q.data.storage_offset() % 16 == 0 for q in (x, w)
        )
        if dense and card // 100 == 9 and _takes_experts(product, card, 16):
            return _grouped_rows, dtype == torch.bfloat16
        return None
    if is_wide(x) and is_wide(w):
        return _dense(x.dtype), dtype in (x.dtype, torch.float32)
    if is_wide(x) or is_wide(w) or not has_rows(x):
        return None
    if all(_is_scaled_by_row(q, "int8") for q in (x, w)):
        return None if columns % 8 or depth % 8 else (_integers, dtype == torch.int32)
    if not all(isinstance(q, QuantizedTensor) or element_of(q).is_fp8 for q in (x, w)):
        return None
    left, right = shapes.with_row_scales(as_matrix(_with_scale(x))), _with_scale(w)
    recipes, bits = scaled_mm.recipes(left, right), element_of(x).bits
    if recipes is None or card not in _SCALED_MM_CARDS[recipes[0], bits] or columns % 16:
        return None
    if "128" in recipes[0] and (columns % 128 or depth % 128):
        return None
    if recipes[0] == "RowWise" and element_of(w).name != "float8_e4m3fn":
        return None
    is_mxfp4 = (recipes[0], bits) == ("BlockWise1x32", 4)  # Its kernel takes no bias.
    takes_bias = bias is None or (bias.dtype == dtype and dtype in _HALVES and not is_mxfp4)
    has_two_levels = left.global_scale is not None or right.global_scale is not None
    takes_scales = not has_two_levels or scaled_mm.has_safe_global_scales()
    writable = scaled_mm.output_dtypes(recipes[0], bits, card)
    if dtype in writable and takes_bias and takes_scales:
        return _scaled(recipes, dtype, is_whole=True), True
    if torch.float32 in writable:
        return _scaled(recipes, torch.float32, is_whole=False), False
    if dtype == torch.bfloat16:
        return _scaled(recipes, dtype, is_whole=False), False
    return None  # Rounding to bfloat16 on the way would show.


def _offer(
    name: str,
    widening: Widening,
    fusion: Fusion,
    reason: str,
    arithmetic: Arithmetic,
    is_proven: bool,
) -> Offer:
    kernel = Kernel(name, computed_with(lambda problem: arithmetic))
    kernels = functools.partial(iter, [kernel])
    return Offer(name, widening, fusion, reason, kernels, is_proven=is_proven)


def _reference_offer(problem: Problem, reason: str) -> Offer:
    factors = problem.operator.factors(problem.samples)
    widens = not problem.is_empty and not all(map(is_wide, factors))
    widening = Widening.IN_MEMORY if widens else Widening.NONE
    arithmetic = reference_arithmetic(accumulator(factors))
    return _offer("reference", widening, Fusion.LAST_RESORT, reason, arithmetic, is_proven=True)


def _offers_on_card(problem: Problem, card: int) -> Iterator[Offer]:
    operator, options, samples = problem.operator, problem.options, problem.samples
    factors, products = operator.factors(samples), operator.products(options, samples)
    dtype, out_dtype = compute_dtype(factors), problem.outputs[0].dtype
    bias = products[0].bias if products else None
    fusion = fusion_of(problem) if bias is None or bias.dtype == out_dtype else Fusion.PRODUCTS
    # What the product itself is asked for, if torch does the rest.
    wanted = out_dtype if fusion == Fusion.WHOLE else torch.float32
    # torch's own operator on unquantized operands is what the reference would call too.
    is_unquantized = all(map(is_wide, factors))

    reason = f"The card multiplies in {name_of(factors[0])}. {_UNCOMPILED}"
    weight_kinds = {(name_of(p.w), getattr(p.w, "axis", None)) for p in products}
    if len(weight_kinds) == 1 and (native := _native(products[0], card, wanted)):
        multiply, is_one_kernel = native
        own_fusion = fusion if is_one_kernel else Fusion.PRODUCTS
        arithmetic = Arithmetic(dtype, multiply)
        yield _offer("native", Widening.NONE, own_fusion, reason, arithmetic, is_unquantized)

    widening = Widening.NONE
    if not is_unquantized:
        widening, reason = Widening.IN_MEMORY, f"{why_emulated(factors)} {_UNCOMPILED}"
    if not products:
        has_kernel = (fusion == Fusion.WHOLE and wanted == dtype) or dtype.itemsize > 2
    elif is_unquantized:
        has_kernel = False  # It was offered above.
    elif products[0].offsets is not None:
        has_kernel = dtype == torch.bfloat16 == wanted and _takes_experts(products[0], card, 8)
    else:
        has_kernel = True
    if has_kernel and wanted != torch.int32:
        arithmetic = Arithmetic(dtype, _dense(dtype))
        yield _offer("widened", widening, fusion, reason, arithmetic, is_unquantized)
    yield _reference_offer(problem, reason)


def offers(problem: Problem, target: Target) -> Iterator[Offer]:
    factors = problem.operator.factors(problem.samples)
    if target.card is None or problem.is_empty:
        yield _reference_offer(problem, "torch multiplies the decoded values.")
    elif max(size for x in factors for size in x.shape) < 2**31:  # cuBLAS counts in 32 bits.
        yield from _offers_on_card(problem, target.card.version)
