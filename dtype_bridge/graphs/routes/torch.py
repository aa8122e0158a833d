"""The route through torch's operators. It takes any problem, and needs no compile."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge._compat import torch as compat
from dtype_bridge.graphs.gpus import Ability, Gpu, Target
from dtype_bridge.graphs.ops.arithmetic import Arithmetic, Multiply, Product, reference_arithmetic
from dtype_bridge.graphs.ops.buckets import as_matrix, has_rows, with_rows
from dtype_bridge.graphs.ops.experts import expert_ends, zero_unrouted_rows
from dtype_bridge.graphs.ops.operands import (
    Operand,
    accumulator,
    compute_dtype,
    data_of,
    element_of,
    is_high_precision,
    name_of,
    values_of,
)
from dtype_bridge.graphs.routes.torch_experts import block_recipe, scaled_experts
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import (
    Candidate,
    Fusion,
    Kernel,
    Upcast,
    computed_with,
    fusion_of,
    why_emulated,
    why_native,
)
from dtype_bridge.tensors.interop import scaled_mm
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import ceil_div
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.restating import for_tensor_cores

NAME = "torch"
_UNCOMPILED = "This rests on torch's documentation, not on a compiled kernel."
_HALVES = torch.bfloat16, torch.float16
# scaled_mm's recipe and the elements' bits -> what a GPU needs for torch to run it
_SCALED_MM_NEEDS = {
    ("TensorWise", 8): Ability.FP8,
    ("RowWise", 8): Ability.FP8,
    ("BlockWise1x128", 8): Ability.FP8_BLOCKS,
    ("BlockWise128x128", 8): Ability.FP8_BLOCKS,
    ("BlockWise1x32", 8): Ability.BLOCK_SCALED,
    ("BlockWise1x32", 4): Ability.TORCH_MXFP4,
    ("BlockWise1x16", 4): Ability.BLOCK_SCALED,
}


class _NativeMultiply(NamedTuple):
    """How torch multiplies two operands as they are."""

    multiply: Multiply
    is_one_kernel: bool


def _finished(y: Tensor, x: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = values_of(y if bias is None else y + bias, dtype)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)


def _row_major(tensor: Tensor) -> Tensor:
    """Aligns it too. torch checks even the stride of an axis of size 1."""
    return scaled_mm.row_major(tensor.flatten(0, -2)).view(tensor.shape)


def _dense(dtype: torch.dtype) -> Multiply:
    """Multiplies in `dtype`, to which quantized operands are upcast first."""

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype
    ) -> Tensor:
        x, w = values_of(x, dtype), values_of(w, dtype)
        if offsets is not None:
            ends = expert_ends(offsets, len(x))
            y = functional.grouped_mm(_row_major(x), _row_major(w).mT, offs=ends)
            return _finished(zero_unrouted_rows(y, ends), x, bias, out_dtype)
        if out_dtype == dtype and (bias is None or bias.dtype == dtype):
            return functional.linear(x, w, bias)
        if dtype in _HALVES:
            return _finished(torch.mm(as_matrix(x), w.mT, torch.float32), x, bias, out_dtype)
        return _finished(as_matrix(x) @ w.mT, x, bias, out_dtype)

    return multiply


def _with_scale(x: Operand) -> QuantizedTensor:
    """Gives plain FP8 a scale of 1. Every call pays for this, so it checks nothing."""
    if isinstance(x, QuantizedTensor):
        return x
    spec = QuantizedSpec(Scheme(x.dtype), x.shape, x.ndim - 1, torch.bfloat16)
    return assembled(spec, x, x.new_ones((), dtype=torch.float32))


def _restated(
    x: QuantizedTensor, w: QuantizedTensor, gpu: Gpu
) -> tuple[QuantizedTensor, QuantizedTensor]:
    has_block_scaling = gpu.has(Ability.BLOCK_SCALED)
    return for_tensor_cores(x, has_block_scaling), for_tensor_cores(w, has_block_scaling)


def _row_multiple(recipe: str) -> int:
    """cuBLASLt reads the scales of blocks of 128 four rows at a time."""
    return 4 if "128" in recipe else 1


def _scaled(
    recipes: tuple[str, str], written: torch.dtype, is_whole: bool, restated_for: Gpu | None
) -> Multiply:
    """The kernel writes `written`. If it `is_whole`, it also takes the bias and global scales."""
    row_multiple = _row_multiple(recipes[0])

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        left, right = as_matrix(_with_scale(x)), _with_scale(w)
        if restated_for is not None:
            left, right = _restated(left, right, restated_for)
        rows = left.shape[0]
        if rows % row_multiple:
            left = with_rows(left, ceil_div(rows, row_multiple) * row_multiple)
        global_scales, fused_bias = [], None
        if not is_whole:
            global_scales = [q.global_scale for q in (left, right) if q.global_scale is not None]
            left, right = left._with(global_scale=None), right._with(global_scale=None)
        elif bias is not None:
            fused_bias, bias = scaled_mm.aligned_vector(bias), None
        arguments = scaled_mm.arguments(left, right, recipes)
        y = functional.scaled_mm(**arguments, bias=fused_bias, output_dtype=written)
        for scale in global_scales:
            y *= scale
        return _finished(y if len(y) == rows else y[:rows], x, bias, dtype)

    return multiply


def _quantized_experts(
    x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor) and offsets is not None
    ends = expert_ends(offsets, x.shape[0])
    y = scaled_experts(x, w, ends)
    return _finished(zero_unrouted_rows(y, ends), x, bias, dtype)


def _integers(
    x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    matrix = as_matrix(x)
    rows = matrix.shape[0]
    codes = with_rows(data_of(matrix), max(rows, 32))  # The operator takes more than 16 rows.
    weight_codes = _row_major(data_of(w))
    padded_sums = compat.int8_matmul(_row_major(codes), weight_codes.mT)
    y = padded_sums[:rows]
    if isinstance(matrix, QuantizedTensor):
        y = y * matrix.scale
    if isinstance(w, QuantizedTensor):
        y = y * w.scale.reshape(-1)
    return _finished(y, x, bias, dtype)


def _is_scaled_by_row(x: Operand, element: str) -> bool:
    return (
        isinstance(x, QuantizedTensor) and x.scheme == Scheme(element, -1) and x.axis == x.ndim - 1
    )


def _is_int8(x: Operand) -> bool:
    """Returns whether it is int8 with no scale, with one, or with one for each row."""
    if not isinstance(x, QuantizedTensor):
        return x.dtype == torch.int8
    return _is_scaled_by_row(x, "int8") or (x.scheme == Scheme("int8") and not x.batch_dims)


def _takes_experts(w: Operand, gpu: Gpu, multiple: int) -> bool:
    experts, columns, depth = w.shape
    sizes_fit = experts < 1024 and columns % multiple == 0 and depth % multiple == 0
    return gpu.has(Ability.TORCH_EXPERTS) and sizes_fit


def _native_experts(x: Operand, w: Operand, gpu: Gpu, dtype: torch.dtype) -> _NativeMultiply | None:
    is_one_kernel = dtype == torch.bfloat16
    if is_high_precision(x) and is_high_precision(w):
        takes_them = x.dtype == torch.bfloat16 and _takes_experts(w, gpu, 8)
        return _NativeMultiply(_dense(x.dtype), is_one_kernel) if takes_them else None
    for codes in data_of(x), data_of(w):
        if not codes.is_contiguous() or codes.storage_offset() % 16:
            return None
    if all(_is_scaled_by_row(operand, "float8_e4m3fn") for operand in (x, w)):
        takes_them = gpu.has(Ability.TORCH_FP8_EXPERTS) and _takes_experts(w, gpu, 16)
        return _NativeMultiply(_quantized_experts, is_one_kernel) if takes_them else None
    have_one_recipe = block_recipe(x) is not None and block_recipe(x) == block_recipe(w)
    if not have_one_recipe or element_of(x) != element_of(w):
        return None
    takes_them = gpu.has(Ability.TORCH_BLOCK_SCALED_EXPERTS) and _takes_experts(w, gpu, 128)
    return _NativeMultiply(_quantized_experts, is_one_kernel=False) if takes_them else None


def _native_scaled(product: Product, gpu: Gpu, dtype: torch.dtype) -> _NativeMultiply | None:
    x, w, _, bias = product
    columns, depth = w.shape
    left, right = shapes.with_row_scales(as_matrix(_with_scale(x))), _with_scale(w)
    recipes, bits = scaled_mm.recipes(left, right), element_of(x).bits
    restated_for = gpu if recipes is None else None
    if restated_for is not None:
        recipes = scaled_mm.recipes(*_restated(left, right, gpu))
    if recipes is None or columns % 16:
        return None
    recipe = recipes[0]
    needs = _SCALED_MM_NEEDS[recipe, bits]
    if not gpu.has(needs) or (needs is Ability.FP8_BLOCKS and (columns % 128 or depth % 128)):
        return None
    if recipe == "RowWise" and element_of(w).name != "float8_e4m3fn":
        return None
    has_bias_input = dtype in _HALVES and needs is not Ability.TORCH_MXFP4
    takes_bias = bias is None or (has_bias_input and bias.dtype == dtype)
    has_two_levels = left.global_scale is not None or right.global_scale is not None
    takes_scales = not has_two_levels or compat.scaled_mm_keeps_global_scales_apart()
    writable = scaled_mm.output_dtypes(recipe, bits, gpu.capability)
    if dtype in writable and takes_bias and takes_scales:
        multiply = _scaled(recipes, dtype, is_whole=True, restated_for=restated_for)
        rows = left.shape[0]
        repeats_scale = recipe == "RowWise" and rows > 1 and not left.scheme.block
        is_staged = restated_for is not None or repeats_scale or rows % _row_multiple(recipe)
        return _NativeMultiply(multiply, is_one_kernel=not is_staged)
    written = torch.float32 if torch.float32 in writable else torch.bfloat16
    if written == torch.bfloat16 != dtype:
        return None  # Rounding to bfloat16 on the way would show.
    multiply = _scaled(recipes, written, is_whole=False, restated_for=restated_for)
    return _NativeMultiply(multiply, is_one_kernel=False)


def _native(product: Product, gpu: Gpu, dtype: torch.dtype) -> _NativeMultiply | None:
    x, w, offsets, _ = product
    if offsets is not None:
        return _native_experts(x, w, gpu, dtype)
    if is_high_precision(x) and is_high_precision(w):
        return _NativeMultiply(_dense(x.dtype), is_one_kernel=dtype in (x.dtype, torch.float32))
    if is_high_precision(x) or is_high_precision(w) or not has_rows(x):
        return None
    if _is_int8(x) and _is_int8(w):
        sizes_fit = all(size % 8 == 0 for size in w.shape)
        return _NativeMultiply(_integers, is_one_kernel=dtype == torch.int32) if sizes_fit else None
    if all(isinstance(q, QuantizedTensor) or element_of(q).is_fp8 for q in (x, w)):
        return _native_scaled(product, gpu, dtype)
    return None


def _candidate(
    name: str, upcast: Upcast, fusion: Fusion, reason: str, arithmetic: Arithmetic, is_proven: bool
) -> Candidate:
    kernel = Kernel(name, computed_with(lambda problem: arithmetic))
    kernels = functools.partial(iter, [kernel])
    return Candidate(name, upcast, fusion, reason, kernels, is_proven=is_proven)


def _reference(problem: Problem, reason: str) -> Candidate:
    is_upcast = not problem.is_empty and not all(map(is_high_precision, problem.factors))
    upcast = Upcast.IN_MEMORY if is_upcast else Upcast.NONE
    arithmetic = reference_arithmetic(accumulator(problem.factors))
    return _candidate("reference", upcast, Fusion.LAST_RESORT, reason, arithmetic, is_proven=True)


def _candidates_on(gpu: Gpu, problem: Problem) -> Iterator[Candidate]:
    factors, products = problem.factors, problem.products
    dtype, out_dtype = compute_dtype(factors), problem.outputs[0].dtype
    bias = products[0].bias if products else None
    fusion = fusion_of(problem) if bias is None or bias.dtype == out_dtype else Fusion.PRODUCTS
    # What the product itself is asked for, if torch does the rest.
    wanted = out_dtype if fusion == Fusion.WHOLE else torch.float32
    # torch's own operator on unquantized operands is what the reference would call too.
    is_unquantized = all(map(is_high_precision, factors))

    reason = f"{why_native(name_of(factors[0]))} {_UNCOMPILED}"
    weight_kinds = {(name_of(p.w), getattr(p.w, "axis", None)) for p in products}
    if len(weight_kinds) == 1 and (native := _native(products[0], gpu, wanted)):
        own_fusion = fusion if native.is_one_kernel else Fusion.PRODUCTS
        arithmetic = Arithmetic(dtype, native.multiply)
        yield _candidate("native", Upcast.NONE, own_fusion, reason, arithmetic, is_unquantized)

    upcast = Upcast.NONE
    if not is_unquantized:
        upcast, reason = Upcast.IN_MEMORY, f"{why_emulated(factors)} {_UNCOMPILED}"
    if not products:
        has_kernel = (fusion == Fusion.WHOLE and wanted == dtype) or dtype.itemsize > 2
    elif is_unquantized:
        has_kernel = False  # It is the native candidate.
    elif products[0].offsets is not None:
        has_kernel = dtype == torch.bfloat16 == wanted and _takes_experts(products[0].w, gpu, 8)
    else:
        has_kernel = True
    if has_kernel and wanted != torch.int32:
        arithmetic = Arithmetic(dtype, _dense(dtype))
        yield _candidate("dense", upcast, fusion, reason, arithmetic, is_unquantized)
    yield _reference(problem, reason)


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    if len(problem.factors) == 1:
        yield _reference(problem, "torch's operators do it, in several kernels.")
    elif target.gpu is None or problem.is_empty:
        yield _reference(problem, "torch multiplies the dequantized values.")
    elif problem.fits_32_bits:
        yield from _candidates_on(target.gpu, problem)
