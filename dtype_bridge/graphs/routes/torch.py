"""The route through torch's operators. It takes any problem, and needs no compile.

A problem is an operator with its options and its operands' types and layouts. Its `factors` are
the operands that are multiplied, the input first. Its `products` are the x @ w^T in it: one, two in
a gated layer, or none in a convolution, an attention or a norm. A candidate is one way to run it,
and its `Fusion` says whether one kernel does it all (WHOLE) or torch finishes the sums (PRODUCTS).
A recipe is torch's name for how an operand is scaled, such as "RowWise".

A `Multiply` is a function that returns x @ w^T + bias in a given dtype, for x [..., K] and
w [N, K]. With `offsets`, w is [experts, N, K], and they give the row of x at which each one ends.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge._compat import torch as compat
from dtype_bridge.graphs.gpus import Ability, Gpu, Target
from dtype_bridge.graphs.ops.arithmetic import Arithmetic, Multiply, Product, reference_arithmetic
from dtype_bridge.graphs.ops.buckets import as_matrix, is_matrix_of_rows, resized_to_rows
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
_INT_MM_ROWS = 32  # What x is padded to, since torch's int8 product takes more than 16 rows.
_TOO_MANY_EXPERTS = 1024  # For torch's grouped products.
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


def _with_bias_and_shape(y: Tensor, x: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns a matrix of sums plus the bias, in `dtype` and with the leading axes of `x`."""
    if bias is not None:
        y = y + bias
    y = values_of(y, dtype)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)


def _row_major(tensor: Tensor) -> Tensor:
    """Returns the tensor dense and aligned. torch checks even the stride of an axis of size 1."""
    return scaled_mm.row_major(tensor.flatten(0, -2)).view(tensor.shape)


def _dense_product(dtype: torch.dtype) -> Multiply:
    """Returns a function that converts or dequantizes both operands to `dtype`, and multiplies."""

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype
    ) -> Tensor:
        x = values_of(x, dtype)
        w = values_of(w, dtype)
        if offsets is not None:
            # The offsets are made valid. Rows past the last end have no expert, and get zeros.
            ends = expert_ends(offsets, len(x))
            y = functional.grouped_mm(_row_major(x), _row_major(w).mT, offs=ends)
            return _with_bias_and_shape(zero_unrouted_rows(y, ends), x, bias, out_dtype)
        is_all_one_dtype = out_dtype == dtype and (bias is None or bias.dtype == dtype)
        if is_all_one_dtype:
            return functional.linear(x, w, bias)
        # Otherwise the bias is added to the sums, which are then rounded to `out_dtype`.
        if dtype in _HALVES:
            # The third argument keeps the sums in float32, so that they are rounded only once.
            sums = torch.mm(as_matrix(x), w.mT, torch.float32)
        else:
            sums = as_matrix(x) @ w.mT
        return _with_bias_and_shape(sums, x, bias, out_dtype)

    return multiply


def _with_scale(x: Operand) -> QuantizedTensor:
    """Wraps a plain FP8 tensor as a QuantizedTensor with scale 1. Others are returned unchanged.

    This runs at every call, so it skips the constructor's checks.
    """
    if isinstance(x, QuantizedTensor):
        return x
    spec = QuantizedSpec(Scheme(x.dtype), x.shape, x.ndim - 1, torch.bfloat16)
    return assembled(spec, x, x.new_ones((), dtype=torch.float32))


def _restated(
    x: QuantizedTensor, w: QuantizedTensor, gpu: Gpu
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Returns both operands with the same values, in schemes that this GPU's tensor cores read."""
    has_block_scaling = gpu.has(Ability.BLOCK_SCALED)
    return for_tensor_cores(x, has_block_scaling), for_tensor_cores(w, has_block_scaling)


def _row_multiple(recipe: str) -> int:
    """Returns what the number of rows of x must divide by under this recipe.

    That is 4 for "BlockWise1x128" and "BlockWise128x128", whose scales cuBLASLt reads in fours.
    """
    return 4 if "128" in recipe else 1


def _scaled_mm_product(
    recipes: tuple[str, str],
    written_dtype: torch.dtype,
    fuses_epilogue: bool,
    restated_for: Gpu | None,
) -> Multiply:
    """Returns a function that multiplies through `scaled_mm`, whose kernel writes `written_dtype`.

    `recipes` are torch's names for how x and w are scaled, such as ("RowWise", "RowWise"). With
    `fuses_epilogue`, the kernel applies the bias and the global scales. Without it, torch applies
    them afterwards. If `restated_for` is a GPU, each call first converts the operands, with no
    change of value, to schemes that its tensor cores read.
    """
    row_multiple = _row_multiple(recipes[0])

    def multiply(
        x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        # A plain FP8 tensor gets a scale of 1, and the leading axes of x fold into its rows.
        left = as_matrix(_with_scale(x))
        right = _with_scale(w)
        if restated_for is not None:
            left, right = _restated(left, right, restated_for)
        rows = left.shape[0]
        if rows % row_multiple:
            left = resized_to_rows(left, ceil_div(rows, row_multiple) * row_multiple)

        # What is `later` is applied by torch after the kernel.
        later_scales = []
        later_bias = bias
        fused_bias = None
        if not fuses_epilogue:
            later_scales = [q.global_scale for q in (left, right) if q.global_scale is not None]
            # `_with` replaces a field, so the kernel gets the same codes with no global scale.
            left = left._with(global_scale=None)
            right = right._with(global_scale=None)
        elif bias is not None:
            fused_bias = scaled_mm.aligned_vector(bias)
            later_bias = None

        arguments = scaled_mm.arguments(left, right, recipes)
        y = functional.scaled_mm(**arguments, bias=fused_bias, output_dtype=written_dtype)
        for scale in later_scales:
            y *= scale
        if len(y) != rows:  # The rows were padded above.
            y = y[:rows]
        return _with_bias_and_shape(y, x, later_bias, dtype)

    return multiply


def _quantized_experts(
    x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Multiplies each expert with its rows, through `scaled_grouped_mm`."""
    assert isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor) and offsets is not None
    ends = expert_ends(offsets, x.shape[0])
    y = scaled_experts(x, w, ends)
    return _with_bias_and_shape(zero_unrouted_rows(y, ends), x, bias, dtype)


def _int8_product(
    x: Operand, w: Operand, offsets: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Multiplies int8 codes into int32 sums, and then applies any scales and the bias.

    Each operand has no scale, one, or one for each row. `offsets` is always None here.
    """
    matrix = as_matrix(x)
    rows = matrix.shape[0]
    # Too few rows are padded, and their sums are cut off again below.
    codes = resized_to_rows(data_of(matrix), max(rows, _INT_MM_ROWS))
    weight_codes = _row_major(data_of(w))
    padded_sums = compat.int8_matmul(_row_major(codes), weight_codes.mT)
    y = padded_sums[:rows]
    if isinstance(matrix, QuantizedTensor):
        y = y * matrix.scale
    if isinstance(w, QuantizedTensor):
        # The weight's rows are the result's columns.
        y = y * w.scale.reshape(-1)
    return _with_bias_and_shape(y, x, bias, dtype)


def _is_scaled_by_row(x: Operand, element: str) -> bool:
    """Returns whether it has codes of this type, and one float32 scale for each row."""
    if not isinstance(x, QuantizedTensor):
        return False
    return x.scheme == Scheme(element, -1) and x.axis == x.ndim - 1


def _is_int8(x: Operand) -> bool:
    """Returns whether it is int8 with no scale, with one, or with one for each row."""
    if not isinstance(x, QuantizedTensor):
        return x.dtype == torch.int8
    has_one_scale = x.scheme == Scheme("int8") and not x.batch_dims
    return has_one_scale or _is_scaled_by_row(x, "int8")


def _takes_experts(w: Operand, gpu: Gpu, multiple: int) -> bool:
    """Returns whether torch has one kernel for the stack of experts `w`.

    That kernel needs each expert's two sizes to divide by `multiple`.
    """
    experts, columns, depth = w.shape
    sizes_fit = experts < _TOO_MANY_EXPERTS and columns % multiple == 0 and depth % multiple == 0
    return gpu.has(Ability.TORCH_EXPERTS) and sizes_fit


def _native_experts(x: Operand, w: Operand, gpu: Gpu, dtype: torch.dtype) -> _NativeMultiply | None:
    """Returns torch's grouped product for these operands as they are, or None if it has none.

    It takes bfloat16, E4M3 that is scaled by row, or two operands in the same scaled blocks.
    `dtype` is that of the result.
    """
    is_one_kernel = dtype == torch.bfloat16  # The grouped kernels write nothing else.
    if is_high_precision(x) and is_high_precision(w):
        takes_them = x.dtype == torch.bfloat16 and _takes_experts(w, gpu, multiple=8)
        return _NativeMultiply(_dense_product(x.dtype), is_one_kernel) if takes_them else None
    # The codes are bytes, and the kernels read them from an address that is a multiple of 16.
    for codes in data_of(x), data_of(w):
        is_dense_and_aligned = codes.is_contiguous() and codes.storage_offset() % 16 == 0
        if not is_dense_and_aligned:
            return None
    if all(_is_scaled_by_row(operand, "float8_e4m3fn") for operand in (x, w)):
        takes_them = gpu.has(Ability.TORCH_FP8_EXPERTS) and _takes_experts(w, gpu, multiple=16)
        return _NativeMultiply(_quantized_experts, is_one_kernel) if takes_them else None
    # What is left has to be MXFP8, MXFP4 or NVFP4, and the same on both sides.
    recipe = block_recipe(x)
    if recipe is None:
        return None
    is_same_on_both_sides = recipe == block_recipe(w) and element_of(x) == element_of(w)
    if not is_same_on_both_sides:
        return None
    if gpu.has(Ability.TORCH_BLOCK_SCALED_EXPERTS) and _takes_experts(w, gpu, multiple=128):
        # Further kernels move the scales of x, so that each expert's start a new tile.
        return _NativeMultiply(_quantized_experts, is_one_kernel=False)
    return None


def _scaled_mm_takes(recipe: str, w: Operand, gpu: Gpu) -> bool:
    """Returns whether `scaled_mm` has a kernel for this recipe and this weight on the GPU.

    Every recipe needs a multiple of 16 output columns. Blocks of 128 need a weight of whole
    128 x 128 blocks, and a scale for each row needs a weight in E4M3.
    """
    columns, depth = w.shape
    needed_ability = _SCALED_MM_NEEDS[recipe, element_of(w).bits]
    has_aligned_columns = columns % 16 == 0
    if not gpu.has(needed_ability) or not has_aligned_columns:
        return False
    if needed_ability is Ability.FP8_BLOCKS:
        return columns % 128 == 0 and depth % 128 == 0
    if recipe == "RowWise":
        return element_of(w).name == "float8_e4m3fn"
    return True


def _scaled_mm_adds_bias(bias: Tensor, recipe: str, bits: int, dtype: torch.dtype) -> bool:
    """Returns whether the kernel of `scaled_mm` can add this bias to a result of `dtype`.

    Both need the same 16-bit dtype, and the MXFP4 kernel adds none. `bits` is the width of a code.
    """
    ignores_bias = _SCALED_MM_NEEDS[recipe, bits] is Ability.TORCH_MXFP4
    return dtype in _HALVES and bias.dtype == dtype and not ignores_bias


def _copies_left_operand(left: QuantizedTensor, recipe: str) -> bool:
    """Returns whether each call needs a copy before `scaled_mm` takes the input `left`.

    Either its one scale has to be repeated for each row, or its rows have to be padded.
    """
    rows = left.shape[0]
    has_one_scale = not left.scheme.block
    repeats_scale = recipe == "RowWise" and rows > 1 and has_one_scale
    pads_rows = rows % _row_multiple(recipe) != 0
    return repeats_scale or pads_rows


def _native_scaled(product: Product, gpu: Gpu, dtype: torch.dtype) -> _NativeMultiply | None:
    """Returns the product through `scaled_mm`, or None if that refuses these FP8 or FP4 operands.

    The kernel writes `dtype` itself if it can also apply the bias and the global scales. Otherwise
    it writes bare sums, and torch finishes them.
    """
    x, w, _, bias = product
    # If x is scaled in 2-D tiles, each row gets a copy of its scales.
    left = shapes.with_row_scales(as_matrix(_with_scale(x)))
    right = _with_scale(w)
    # One recipe for each operand, or None if torch has no such pair.
    recipes = scaled_mm.recipes(left, right)
    restated_for = None
    if recipes is None:  # torch may yet take the same values in other schemes.
        restated_for = gpu
        recipes = scaled_mm.recipes(*_restated(left, right, gpu))
    if recipes is None:
        return None
    left_recipe = recipes[0]
    if not _scaled_mm_takes(left_recipe, w, gpu):
        return None

    # First choice: the kernel does it all.
    bits = element_of(x).bits
    writable_dtypes = scaled_mm.output_dtypes(left_recipe, bits, gpu.capability)
    takes_bias = bias is None or _scaled_mm_adds_bias(bias, left_recipe, bits, dtype)
    has_global_scale = left.global_scale is not None or right.global_scale is not None
    # An older torch keeps the product of the global scales in one buffer for all streams, so there
    # they are applied after the kernel.
    takes_scales = not has_global_scale or compat.scaled_mm_keeps_global_scales_apart()
    if dtype in writable_dtypes and takes_bias and takes_scales:
        multiply = _scaled_mm_product(
            recipes, dtype, fuses_epilogue=True, restated_for=restated_for
        )
        copies_an_operand = restated_for is not None or _copies_left_operand(left, left_recipe)
        return _NativeMultiply(multiply, is_one_kernel=not copies_an_operand)

    # Otherwise it writes bare sums, in a dtype that loses nothing that `dtype` would keep.
    if torch.float32 in writable_dtypes:
        sums_dtype = torch.float32
    elif dtype == torch.bfloat16:
        sums_dtype = torch.bfloat16
    else:
        return None  # Rounding to bfloat16 on the way would show.
    multiply = _scaled_mm_product(
        recipes, sums_dtype, fuses_epilogue=False, restated_for=restated_for
    )
    return _NativeMultiply(multiply, is_one_kernel=False)


def _native_multiply(product: Product, gpu: Gpu, dtype: torch.dtype) -> _NativeMultiply | None:
    """Returns how torch multiplies the operands into `dtype` with no upcast, or None.

    Both have to be of one kind: high-precision, int8 with weight sizes that divide by 8, or else
    in formats that `scaled_mm` takes. With `offsets`, w is a stack of experts.
    """
    x, w, offsets, _ = product
    if offsets is not None:
        return _native_experts(x, w, gpu, dtype)
    if is_high_precision(x) and is_high_precision(w):
        # torch's kernel writes the operands' dtype or float32. Any other takes a cast.
        is_one_kernel = dtype in (x.dtype, torch.float32)
        return _NativeMultiply(_dense_product(x.dtype), is_one_kernel)
    is_mixed_precision = is_high_precision(x) or is_high_precision(w)
    can_flatten_to_matrix = is_matrix_of_rows(x)
    if is_mixed_precision or not can_flatten_to_matrix:
        return None
    if _is_int8(x) and _is_int8(w):
        sizes_fit = all(size % 8 == 0 for size in w.shape)
        if not sizes_fit:
            return None
        # torch's kernel writes int32 sums. Scaling or casting them takes further kernels.
        return _NativeMultiply(_int8_product, is_one_kernel=dtype == torch.int32)
    are_quantized_or_fp8 = all(
        isinstance(operand, QuantizedTensor) or element_of(operand).is_fp8 for operand in (x, w)
    )
    if are_quantized_or_fp8:
        return _native_scaled(product, gpu, dtype)
    return None


def _candidate(
    name: str, upcast: Upcast, fusion: Fusion, reason: str, arithmetic: Arithmetic, is_proven: bool
) -> Candidate:
    """Returns a candidate that multiplies by `arithmetic`, and leaves the rest to torch's ops.

    A candidate that `is_proven` skips the first-use check against the reference.
    """
    kernel = Kernel(name, computed_with(lambda problem: arithmetic))
    return Candidate(name, upcast, fusion, reason, lambda: iter([kernel]), is_proven=is_proven)


def _reference(problem: Problem, reason: str) -> Candidate:
    """Returns the last resort, which dequantizes and computes in float32 or float64."""
    is_upcast = not problem.is_empty and not all(map(is_high_precision, problem.factors))
    upcast = Upcast.IN_MEMORY if is_upcast else Upcast.NONE
    arithmetic = reference_arithmetic(accumulator(problem.factors))
    return _candidate("reference", upcast, Fusion.LAST_RESORT, reason, arithmetic, is_proven=True)


def _torch_fusion(problem: Problem) -> Fusion:
    """Returns WHOLE if one call of torch's operator gives the output, and otherwise PRODUCTS.

    A bias whose dtype is not the output's has to be added by a second call.
    """
    bias = problem.products[0].bias if problem.products else None
    if bias is not None and bias.dtype != problem.outputs[0].dtype:
        return Fusion.PRODUCTS
    return fusion_of(problem)


def _has_dense_kernel(
    problem: Problem, gpu: Gpu, fusion: Fusion, product_dtype: torch.dtype
) -> bool:
    """Returns whether to offer torch's operator on operands that are upcast in memory.

    `product_dtype` is the dtype that the operator has to return. It is not offered if it would
    round to fewer bits on the way, or if the native candidate makes the same call.
    """
    operand_dtype = compute_dtype(problem.factors)
    if product_dtype == torch.int32:
        return False  # Sums of floats would not be exact.
    is_conv_attention_or_batched = not problem.products
    if is_conv_attention_or_batched:
        # torch rounds the results of these to the operands' dtype.
        rounds_once = fusion == Fusion.WHOLE and product_dtype == operand_dtype
        has_32_bits_or_more = operand_dtype.itemsize > 2
        return rounds_once or has_32_bits_or_more
    if all(map(is_high_precision, problem.factors)):
        return False  # It is the native candidate.
    _, w, offsets, _ = problem.products[0]
    if offsets is None:
        return True
    # `offsets` divide the rows among experts, and torch's grouped product is for bfloat16 only.
    is_bfloat16 = operand_dtype == torch.bfloat16 and product_dtype == torch.bfloat16
    return is_bfloat16 and _takes_experts(w, gpu, multiple=8)


def _candidates_on(gpu: Gpu, problem: Problem) -> Iterator[Candidate]:
    """Yields torch's native product, its product of upcast operands, and the reference."""
    factors = problem.factors
    # What quantized operands would be upcast to: the first high-precision dtype, or bfloat16.
    operand_dtype = compute_dtype(factors)
    fusion = _torch_fusion(problem)
    # If torch's other operators finish the result, they start from float32 sums.
    product_dtype = problem.outputs[0].dtype if fusion == Fusion.WHOLE else torch.float32
    # On unquantized operands the reference calls the same operator. So those candidates are proven:
    # they skip the check against it on first use.
    is_unquantized = all(map(is_high_precision, factors))

    # `reason` is the sentence that tells a user how the candidate multiplies.
    reason = f"{why_native(name_of(factors[0]))} {_UNCOMPILED}"
    # A gated layer uses one `multiply` for both weights, so they need the same scheme and axis.
    weight_kinds = {(name_of(p.w), getattr(p.w, "axis", None)) for p in problem.products}
    has_one_weight_kind = len(weight_kinds) == 1  # It is false too if there is no x @ w^T.
    native = None
    if has_one_weight_kind:
        native = _native_multiply(problem.products[0], gpu, product_dtype)
    if native is not None:
        native_fusion = fusion if native.is_one_kernel else Fusion.PRODUCTS
        arithmetic = Arithmetic(operand_dtype, native.multiply)
        yield _candidate(
            "native", Upcast.NONE, native_fusion, reason, arithmetic, is_proven=is_unquantized
        )

    # The other two candidates dequantize any quantized operand in memory first.
    upcast = Upcast.NONE
    if not is_unquantized:
        upcast = Upcast.IN_MEMORY
        reason = f"{why_emulated(factors)} {_UNCOMPILED}"
    if _has_dense_kernel(problem, gpu, fusion, product_dtype):
        arithmetic = Arithmetic(operand_dtype, _dense_product(operand_dtype))
        yield _candidate("dense", upcast, fusion, reason, arithmetic, is_proven=is_unquantized)
    yield _reference(problem, reason)


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Yields this route's candidates, best first. Off the GPU there is only the reference.

    On a GPU, a problem gets none if one of its axes cannot be counted in 32 bits.
    """
    is_norm = len(problem.factors) == 1  # Every other operator multiplies two or more.
    if is_norm:
        yield _reference(problem, "torch's operators do it, in several kernels.")
    elif target.gpu is None or problem.is_empty:
        yield _reference(problem, "torch multiplies the dequantized values.")
    elif problem.fits_32_bits:
        yield from _candidates_on(target.gpu, problem)
