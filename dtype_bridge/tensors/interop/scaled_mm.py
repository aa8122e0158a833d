"""The arguments of `torch.nn.functional.scaled_mm`: its recipes, swizzles and strides.

A recipe is torch's name for the values that share a scale, such as "RowWise". To swizzle scales is
to lay them out in 128 x 4 tiles. A capability is 900 for an H100, and 0 without an NVIDIA GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge._compat.torch import cutlass_row_scaling_writes_any_dtype
from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.kernels.devices import capability_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import ceil_div, check_tensor, format_of
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.restating import for_tensor_cores

Scaling: Any = functional.ScalingType
Swizzle: Any = functional.SwizzleType
_FP8 = "float8_e4m3fn", "float8_e5m2"
# (scale type, the rows and the K that one scale covers) -> torch's recipe, and its elements
_RECIPES = {
    ("float32", -1, -1): ("TensorWise", _FP8),
    ("float32", 1, -1): ("RowWise", _FP8),
    ("float32", 1, 128): ("BlockWise1x128", _FP8),
    ("float32", 128, 128): ("BlockWise128x128", _FP8),
    ("float8_e8m0fnu", 1, 32): ("BlockWise1x32", ("float8_e4m3fn", "float4_e2m1fn")),
    ("float8_e4m3fn", 1, 16): ("BlockWise1x16", ("float4_e2m1fn",)),
}


def _recipe(q: QuantizedTensor) -> str | None:
    """Returns torch's name for the scaling of an operand [rows, K], or None if it has none."""
    element = format_of(q.scheme.element)
    block_rows, block_depth = shapes.block_extents_of(q)  # -1 spans the whole axis.
    scale_type = format_of(q.scheme.scale).name
    name, allowed_elements = _RECIPES.get((scale_type, block_rows, block_depth), (None, ()))
    # With `batch_dims`, an FP4 operand has several global scales, and torch takes only one.
    has_several_global_scales = element.bits < 8 and q.batch_dims > 0
    if element.name not in allowed_elements or has_several_global_scales:
        return None
    return name


def recipes(x: QuantizedTensor, w: QuantizedTensor) -> tuple[str, str] | None:
    """Returns torch's names for the scalings of x [M, K] and w [N, K].

    None means that torch does not multiply this pair. A name may be that of a finer scaling than
    the operand has, if repeating its scales gives that.
    """
    x_recipe = _recipe(x)
    w_recipe = _recipe(w)
    x_element = format_of(x.scheme.element)
    w_element = format_of(w.scheme.element)
    if x_recipe is None or w_recipe is None or x_element.bits != w_element.bits:
        return None
    if x_element.name == w_element.name == "float8_e5m2":  # Only one side may be E5M2.
        return None
    if {x_recipe, w_recipe} == {"TensorWise", "RowWise"}:  # One scale can be repeated for each row.
        return "RowWise", "RowWise"
    # If both have square blocks, each scale of x is repeated for its 128 rows.
    if {x_recipe, w_recipe} == {"BlockWise128x128"}:
        return "BlockWise1x128", w_recipe
    # Otherwise both need the same recipe, or 1 x 128 blocks on one side and squares on the other.
    is_row_blocks_by_squares = {x_recipe, w_recipe} == {"BlockWise1x128", "BlockWise128x128"}
    if x_recipe == w_recipe or is_row_blocks_by_squares:
        return x_recipe, w_recipe
    return None


def _is_aligned(tensor: Tensor) -> bool:
    """Returns whether a tensor starts at a multiple of 16 bytes, as far as can be seen.

    While torch.compile traces, there is no address to see, and this returns True.
    """
    if torch.compiler.is_compiling():
        return True
    offset = int(tensor.storage_offset()) * tensor.itemsize
    address = tensor.data_ptr() if is_eager(tensor) else 0
    return offset % 16 == 0 and address % 16 == 0


def aligned_vector(tensor: Tensor) -> Tensor:
    """Returns the tensor as a contiguous vector that starts at a multiple of 16 bytes.

    cuBLASLt needs that, since it is given an address and no stride. It copies only if it has to.
    """
    return row_major(tensor.reshape(1, -1))[0]


def row_major(tensor: Tensor, columns: int | None = None) -> Tensor:
    """Returns a row-major matrix at an aligned address, padded with zeros to this many columns.

    It copies only if it has to. With no `columns`, the width stays as it is.
    """
    rows, width = tensor.shape
    if columns is not None and columns != width:
        return shapes.map_as_bytes(
            tensor, lambda t: functional.pad(t, (0, columns - width)).contiguous()
        )
    if tensor.is_contiguous() and _is_aligned(tensor):
        # An axis of size 1 may have any stride and still count as contiguous.
        return tensor if tensor.stride() == (width, 1) else tensor.reshape(-1).view(rows, width)
    return shapes.map_as_bytes(tensor, lambda t: t.clone(memory_format=torch.contiguous_format))


def kernel_scale(q: QuantizedTensor, recipe: str) -> Tensor:
    """Returns the scales of an operand [rows, K], laid out as cuBLASLt reads them.

    `recipe` is the one that `recipes` gave for it. Under "RowWise", a single scale is repeated for
    each row.
    """
    rows = q.shape[0]
    if recipe == "TensorWise":
        return row_major(q.scale.reshape(1, 1))
    if recipe == "RowWise":
        return row_major(q.scale.reshape(-1, 1).expand(rows, 1))
    if recipe == "BlockWise128x128":  # [K / 128 up to a multiple of 4, rows / 128], by columns
        padded_block_count = ceil_div(q.scale.shape[1], 4) * 4
        return row_major(q.scale, columns=padded_block_count).mT
    if recipe == "BlockWise1x128":  # [rows, K / 128], by columns
        # If q has square blocks, each scale is first repeated for its 128 rows.
        row_scales = shapes.with_row_scales(q).scale
        return row_major(row_scales.mT).mT
    # The other recipes have 8-bit scales, which cuBLASLt reads in 128 x 4 tiles.
    swizzled_as_one_matrix = shapes.with_scale_tiles(q, tile_batch_dims=0)
    return aligned_vector(swizzled_as_one_matrix.scale)


def _global_scale_or_one(q: QuantizedTensor) -> Tensor:
    """Returns the global scale as a vector of one float32, which is 1 if `q` has none."""
    if q.global_scale is None:
        return q.data.new_ones(1, dtype=torch.float32)
    return q.global_scale.reshape(1)


def arguments(x: QuantizedTensor, w: QuantizedTensor, names: tuple[str, str]) -> dict[str, Any]:
    """Returns the keywords of `scaled_mm` for x [M, K] and w [N, K], given their `recipes`."""
    row_bytes = ceil_div(x.data.shape[1], 16) * 16  # cuBLASLt reads K sixteen bytes at a time.
    keywords: dict[str, Any] = {
        "mat_a": row_major(x.data, row_bytes),
        "mat_b": row_major(w.data, row_bytes).mT,
    }
    has_global_scale = x.global_scale is not None or w.global_scale is not None
    # The keywords of x end in "_a", and those of w in "_b".
    for side, q, recipe_name in zip("ab", (x, w), names, strict=True):
        scale = kernel_scale(q, recipe_name)
        # w goes in transposed, so its scales are one row.
        if side == "b" and recipe_name == "RowWise":
            scale = scale.view(1, -1)
        is_swizzled = scale.itemsize == 1  # `kernel_scale` swizzles all 8-bit scales.
        swizzle = Swizzle.SWIZZLE_32_4_4 if is_swizzled else Swizzle.NO_SWIZZLE
        recipe = getattr(Scaling, recipe_name)
        if has_global_scale:  # Both sides then pass two levels: block scales, and a global one.
            global_scale = _global_scale_or_one(q)
            keywords[f"scale_{side}"] = [scale, global_scale]
            keywords[f"scale_recipe_{side}"] = [recipe, Scaling.TensorWise]
            keywords[f"swizzle_{side}"] = [swizzle, Swizzle.NO_SWIZZLE]
        else:
            keywords[f"scale_{side}"] = scale
            keywords[f"scale_recipe_{side}"] = recipe
            keywords[f"swizzle_{side}"] = swizzle
    return keywords


def output_dtypes(recipe: str, bits: int, capability: int) -> tuple[torch.dtype, ...]:
    """Returns the output dtypes that this version of torch's `scaled_mm` gets right on a GPU.

    `bits` is the width of the operands' codes, and `capability` is the GPU's: 900 for an H100.
    """
    is_mxfp4 = (recipe, bits) == ("BlockWise1x32", 4)
    is_by_cutlass = recipe == "RowWise" and capability // 100 != 9  # On Hopper cuBLASLt takes it.
    if is_mxfp4 or (is_by_cutlass and not cutlass_row_scaling_writes_any_dtype()):
        return (torch.bfloat16,)
    return torch.bfloat16, torch.float16, torch.float32


def with_scale(x: Tensor | QuantizedTensor) -> QuantizedTensor | None:
    """Returns x as a QuantizedTensor: as it is, or with a scale of 1 if it is plain FP8.

    Any other plain tensor gives None.
    """
    if isinstance(x, QuantizedTensor):
        return x
    if not format_of(x.dtype).is_fp8:
        return None
    return QuantizedTensor(x, 1.0, Scheme(x.dtype), dtype="bf16")


def _check_matrices(a: QuantizedTensor | Tensor, b: QuantizedTensor | Tensor) -> None:
    """Raises ArgumentError unless `a` is [M, K] and `b` is [K, N], on one device."""
    for role, operand in (("a", a), ("b", b)):
        if not isinstance(operand, QuantizedTensor):
            check_tensor(operand, role)
    if (a.ndim, b.ndim) != (2, 2) or a.shape[1] != b.shape[0] or a.device != b.device:
        raise ArgumentError(
            f"scaled_mm takes [M, K] and [K, N] on one device, not {tuple(a.shape)} and "
            f"{tuple(b.shape)}. A weight [N, K] goes in as w.mT, and a batch as x.reshape(-1, K)."
        )


def _no_recipe_error(a: QuantizedTensor | Tensor, b: QuantizedTensor | Tensor) -> NoEquivalentError:
    """Returns the error for a pair of operands that torch does not multiply."""
    a_type = getattr(a, "scheme", a.dtype)
    b_type = getattr(b, "scheme", b.dtype)
    return NoEquivalentError(
        f"scaled_mm has no recipe for {a_type} times {b_type} with these axes. It takes FP8 by "
        "tensor or row, fp8_group with fp8_block or itself, and pairs of mxfp8, mxfp4 or "
        "nvfp4, all with blocks along K. db.matmul takes any pair."
    )


def _output_dtype_for(x: QuantizedTensor, recipe: str, capability: int) -> torch.dtype:
    """Returns the dtype that `x` was made from, or float32 for float64.

    On an NVIDIA GPU, it returns bfloat16 if torch cannot write that dtype for this recipe.
    """
    wanted = torch.float32 if x.dtype == torch.float64 else x.dtype
    bits = format_of(x.element_type).bits
    is_nvidia_gpu = capability != 0
    if is_nvidia_gpu and wanted not in output_dtypes(recipe, bits, capability):
        return torch.bfloat16
    return wanted


def scaled_mm_args(a: QuantizedTensor | Tensor, b: QuantizedTensor | Tensor) -> dict[str, Any]:
    """Returns the keyword arguments with which `torch.nn.functional.scaled_mm` computes `a @ b`.

    `a` is [M, K] and `b` is [K, N], so a weight goes in as `w.mT`. Codes and scales are copied
    only where the kernel cannot read them as they are. Raises NoEquivalentError for a pair that
    torch has no recipe for.
    """
    _check_matrices(a, b)
    # Plain FP8 gets a scale of 1, and any other plain tensor becomes None.
    x = with_scale(a)
    w = with_scale(b.mT)
    if x is None or w is None:
        raise _no_recipe_error(a, b)
    capability = capability_of(a.device)
    recipe_names = recipes(x, w)
    if recipe_names is None:
        # The same values may have a recipe in the scheme that tensor cores take.
        has_block_scaling = capability >= 1000  # Blackwell and later.
        x = for_tensor_cores(x, has_block_scaling=has_block_scaling)
        w = for_tensor_cores(w, has_block_scaling=has_block_scaling)
        recipe_names = recipes(x, w)
    if recipe_names is None:
        raise _no_recipe_error(a, b)
    x_recipe, _ = recipe_names
    output_dtype = _output_dtype_for(x, x_recipe, capability)
    return arguments(x, w, recipe_names) | {"output_dtype": output_dtype}
