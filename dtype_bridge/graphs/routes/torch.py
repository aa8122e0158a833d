"""The route through torch's operators. It takes any problem, and needs no compile."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.buckets import as_matrix, has_rows, with_rows
from dtype_bridge.graphs.cards import Target
from dtype_bridge.graphs.operator import (
    Arithmetic,
    Operand,
    Product,
    accumulator,
    compute_dtype,
    element_of,
    is_wide,
    name_of,
    reference_arithmetic,
    widened,
)
from dtype_bridge.graphs.problem import Problem
from dtype_bridge.graphs.routes.route import (
    Fusion,
    Kernel,
    Offer,
    Widening,
    computed_with,
    fusion_of,
    why_emulated,
)
from dtype_bridge.graphs.routes.weights import constant, kept
from dtype_bridge.tensors import views
from dtype_bridge.tensors.interop import scaled_mm
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import Scheme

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


def _zero_tail(y: Tensor, offsets: Tensor) -> Tensor:
    """torch leaves the rows that no expert takes unwritten."""
    return y.masked_fill_(torch.arange(len(y), device=y.device)[:, None] >= offsets[-1], 0)


def _safe_offsets(offsets: Tensor, rows: int) -> Tensor:
    return offsets.clamp(0, rows).cummax(0).values.int()


def _plain(tensor: Tensor) -> Tensor:
    """Aligned and row-major. torch checks even the stride of an axis of size 1."""
    return scaled_mm.row_major(tensor.flatten(0, -2)).view(tensor.shape)


def _dense(dtype: torch.dtype) -> Multiply:
    """In `dtype`, to which narrow operands are widened first."""

    def multiply(x: Any, w: Any, offsets: Any, bias: Any, out_dtype: torch.dtype) -> Tensor:
        x, w = widened(x, dtype), widened(w, dtype)
        if offsets is not None:
            offsets = _safe_offsets(offsets, len(x))
            y = functional.grouped_mm(_plain(x), _plain(w).mT, offs=offsets)
            return _finished(_zero_tail(y, offsets), x, bias, out_dtype)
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
    return assembled(x, constant(1.0, x.device), None, None, *facts)


def _kept_scale(w: QuantizedTensor, recipe: str) -> Tensor:
    return kept(w.scale, (recipe, w.shape), lambda: scaled_mm.kernel_scale(w, recipe))


def _scaled(recipes: tuple[str, str], bits: int) -> Multiply:
    only_bfloat16 = (recipes[0], bits) == ("BlockWise1x32", 4)  # And that kernel takes no bias.

    def multiply(x: Any, w: Any, offsets: None, bias: Any, dtype: torch.dtype) -> Tensor:
        rows = as_matrix(_with_scale(x))
        count = rows.shape[0]
        if count % 4 and "128" in recipes[0]:  # cuBLASLt reads these scales four rows at a time.
            (rows,) = with_rows((rows,), (0,), count + -count % 4)
        arguments = scaled_mm.arguments(rows, _with_scale(w), recipes, _kept_scale)
        direct = dtype in _HALVES and (bias is None or (bias.dtype == dtype and not only_bfloat16))
        kind = torch.bfloat16 if only_bfloat16 else dtype if direct else torch.float32
        y = functional.scaled_mm(**arguments, bias=bias if direct else None, output_dtype=kind)
        return _finished(y if len(y) == count else y[:count], x, None if direct else bias, dtype)

    return multiply


def _grouped_rows(x: Any, w: Any, offsets: Tensor, bias: Any, dtype: torch.dtype) -> Tensor:
    """FP8 experts with a scale for each row of both operands."""
    offsets, by_row = _safe_offsets(offsets, x.shape[0]), scaled_mm.Scaling.RowWise
    scales = [q.scale.squeeze(-1).contiguous() for q in (x, w)]
    y = functional.scaled_grouped_mm(  # type: ignore[attr-defined]
        _plain(x.data), _plain(w.data).mT, scales[0], by_row, scales[1], by_row, offs=offsets
    )
    return _finished(_zero_tail(y, offsets), x, bias, dtype)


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
    x, w, offsets = product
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
    left, right = views.with_row_scales(as_matrix(_with_scale(x))), _with_scale(w)
    recipes, bits = scaled_mm.recipes(left, right), element_of(x).bits
    if recipes is None or card not in _SCALED_MM_CARDS[recipes[0], bits] or columns % 16:
        return None
    if "128" in recipes[0] and (columns % 128 or depth % 128):
        return None
    if recipes[0] == "RowWise" and element_of(w).name != "float8_e4m3fn":
        return None
    only_bfloat16 = (recipes[0], bits) == ("BlockWise1x32", 4)
    if only_bfloat16 and dtype != torch.bfloat16:
        return None  # Rounding to bfloat16 on the way would show.
    return _scaled(recipes, bits), dtype in (*_HALVES, torch.float32)


def _offer(
    name: str, widening: Widening, fusion: Fusion, reason: str, arithmetic: Arithmetic
) -> Offer:
    kernel = Kernel(name, computed_with(lambda problem: arithmetic))
    return Offer(name, widening, fusion, reason, functools.partial(iter, [kernel]))


def _takes_bias(problem: Problem) -> bool:
    """Whether there is none, or one that cuBLASLt adds itself."""
    bias = dict(zip(problem.operator.operands, problem.samples, strict=True)).get("bias")
    return bias is None or bias.dtype == problem.outputs[0].dtype


def _offers_on_card(problem: Problem, card: int) -> Iterator[Offer]:
    operator, options, samples = problem.operator, problem.options, problem.samples
    factors, products = operator.factors(samples), operator.products(options, samples)
    dtype, fusion = compute_dtype(factors), fusion_of(problem)
    fusion = fusion if _takes_bias(problem) else Fusion.PRODUCTS
    wanted = problem.outputs[0].dtype if fusion == Fusion.WHOLE else torch.float32
    native = f"The card multiplies in {name_of(factors[0])}. {_UNCOMPILED}"
    kinds = {(name_of(p.w), getattr(p.w, "axis", None)) for p in products}
    if len(kinds) == 1 and (found := _native(products[0], card, wanted)):
        whole = fusion if found[1] else Fusion.PRODUCTS
        yield _offer("native", Widening.NONE, whole, native, Arithmetic(dtype, found[0]))

    narrow = not all(map(is_wide, factors))
    widening = Widening.IN_MEMORY if narrow else Widening.NONE
    reason = f"{why_emulated(factors)} {_UNCOMPILED}" if narrow else native
    experts = [product for product in products if product.offsets is not None]
    if experts:
        in_one_kernel = dtype == torch.bfloat16 == wanted and _takes_experts(experts[0], card, 8)
    else:
        in_one_kernel = (
            bool(products) or (fusion == Fusion.WHOLE and wanted == dtype) or dtype.itemsize > 2
        )
    if in_one_kernel and (narrow or not products) and wanted != torch.int32:
        yield _offer("widened", widening, fusion, reason, Arithmetic(dtype, _dense(dtype)))
    exact = reference_arithmetic(accumulator(factors))
    yield _offer("reference", widening, Fusion.LAST_RESORT, reason, exact)._replace(is_proven=True)


def offers(problem: Problem, target: Target) -> Iterator[Offer]:
    factors = problem.operator.factors(problem.samples)
    if target.card is None or problem.is_empty:
        exact, reason = (
            reference_arithmetic(accumulator(factors)),
            "torch multiplies the decoded values.",
        )
        widening = (
            Widening.NONE if problem.is_empty or all(map(is_wide, factors)) else Widening.IN_MEMORY
        )
        yield _offer("reference", widening, Fusion.LAST_RESORT, reason, exact)._replace(
            is_proven=True
        )
    elif max(size for x in factors for size in x.shape) < 2**31:  # cuBLAS counts in 32 bits.
        yield from _offers_on_card(problem, target.card.version)
