"""Stand-ins for torch's CUDA-only products, which compute from the raw bytes on the CPU.

Each refuses what ScaledBlas.cpp, GroupedBlas.cpp and Blas.cpp refuse in that version of torch, with
a ValueError. What torch accepts and then gets wrong is an AssertionError. Meta tensors would not
do, since torch 2.14 checks nothing on them.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional
from torch.torch_version import TorchVersion

Scaling, Swizzle = functional.ScalingType, functional.SwizzleType
FP4, E4M3, E5M2 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e5m2
HALVES = torch.bfloat16, torch.float16
BLOCKS_OF_128 = Scaling.BlockWise1x128, Scaling.BlockWise128x128
TILED_BLOCKS = {Scaling.BlockWise1x32: 32, Scaling.BlockWise1x16: 16}
CPU_MM, CPU_INT_MM = torch.mm, torch._int_mm


def require(condition, message):
    if not condition:
        raise ValueError(message)


def round_up(count, multiple):
    return -(-count // multiple) * multiple


def from_address(tensor, count):
    """What a kernel reads that is given only the tensor's address."""
    assert tensor.data_ptr() % 16 == 0, "cuBLASLt is given a misaligned address"
    return tensor.as_strided((count,), (1,)).float().double()


def values_of(codes):
    """Of a row-major matrix."""
    require(codes.stride(1) == 1 and codes.stride(0) >= codes.shape[1], "not row-major")
    assert codes.data_ptr() % 16 == codes.stride(0) % 16 == 0, "the rows are misaligned"
    if codes.dtype != FP4:
        return codes.double()
    pairs = codes.view(torch.uint8).numpy()
    nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)
    return torch.from_numpy(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64))


def is_column_major(scale, shape):
    columns_fit = scale.stride(1) == shape[0] or shape[1] == scale.stride(1) == 1
    return scale.shape == shape and scale.stride(0) == 1 and columns_fit


def scale_of_each_value(scale, recipe, swizzle, shape, is_right_operand):
    rows, depth = shape
    row, k = torch.arange(rows)[:, None], torch.arange(depth)
    if recipe in TILED_BLOCKS:
        tiles_across = round_up(depth, 4 * TILED_BLOCKS[recipe]) // (4 * TILED_BLOCKS[recipe])
        count = round_up(rows, 128) * 4 * tiles_across
        require(swizzle == Swizzle.SWIZZLE_32_4_4, "block scales must be swizzled")
        require(scale.is_contiguous() and scale.numel() == count, f"{count} scales are needed")
        wanted = E4M3 if recipe == Scaling.BlockWise1x16 else torch.float8_e8m0fnu
        require(scale.dtype == wanted, f"the scales must be {wanted}")
        block = k // TILED_BLOCKS[recipe]
        tile = row // 128 * tiles_across + block // 4
        place = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        return from_address(scale, count)[place]
    require(scale.dtype == torch.float32, "the scales must be float32")
    if recipe == Scaling.TensorWise:
        require(scale.numel() == 1, "one scale is needed")
        return from_address(scale, 1)
    if recipe == Scaling.RowWise:
        require(scale.shape == ((1, rows) if is_right_operand else (rows, 1)), "bad row scales")
        require(not is_right_operand or scale.stride(1) == 1, "scale_b must have unit stride")
        return from_address(scale, rows)[row]
    blocks = round_up(depth, 128) // 128
    require(rows % 4 == 0, "cuBLASLt reads 128-block scales four rows at a time")
    if recipe == Scaling.BlockWise1x128:
        require(is_column_major(scale, (rows, blocks)), "bad 1 x 128 scales")
        return from_address(scale, rows * blocks)[k // 128 * rows + row]
    grid = round_up(blocks, 4), round_up(rows, 128) // 128
    require(is_column_major(scale, grid), "bad 128 x 128 scales")
    return from_address(scale, grid[0] * grid[1])[row // 128 * grid[0] + k // 128]


def as_list(value):
    return value if isinstance(value, list) else [value]


@dataclass
class TorchOnGpu:
    capability: int  # 900 for an H100.
    version: TorchVersion

    def check_recipes(self, recipes, dtypes, has_bias, output_dtype):
        major, (recipe, other) = self.capability // 100, recipes
        require(self.capability >= 890, "scaled_mm needs compute capability 8.9")
        require(dtypes != (E5M2, E5M2), "two e5m2 matrices are not multiplied")
        takes_fp4 = recipe in TILED_BLOCKS
        allowed = [{FP4}] * takes_fp4 + [{E4M3, E5M2}] * (recipe != Scaling.BlockWise1x16)
        require(any(set(dtypes) <= family for family in allowed), "wrong element types")
        if recipe in BLOCKS_OF_128:
            require(other in BLOCKS_OF_128 and Scaling.BlockWise1x128 in recipes, "no such pair")
            require(major == 9, "128-block scaling is for SM90 only")
            return
        require(recipe == other, "no such pair of recipes")
        if recipe in TILED_BLOCKS:
            require(major >= 10, "cuBLASLt has block scaling from Blackwell on")
        if recipe == Scaling.BlockWise1x32 and FP4 in dtypes:
            require(major == 10, "MXFP4 is for B200 and B300 only")
            assert output_dtype == torch.bfloat16 and not has_bias, "MXFP4's kernel ignores these"
        if recipe == Scaling.RowWise and major != 9:  # CUTLASS takes it.
            require(dtypes[1] == E4M3, "the right operand must be e4m3")
            if self.version < "2.14":
                require(output_dtype in HALVES, "row-wise scaling gives only bf16 and fp16")
                assert output_dtype == torch.bfloat16 or has_bias, "the kernel writes bf16 bits"

    def scaled_mm(
        self,
        mat_a,
        mat_b,
        scale_a,
        scale_recipe_a,
        scale_b,
        scale_recipe_b,
        swizzle_a=None,
        swizzle_b=None,
        bias=None,
        output_dtype=torch.bfloat16,
    ):
        recipes = as_list(scale_recipe_a), as_list(scale_recipe_b)
        scales = as_list(scale_a), as_list(scale_b)
        swizzles = as_list(swizzle_a), as_list(swizzle_b)
        require(mat_a.shape[1] == mat_b.shape[0], "the inner sizes differ")
        require(mat_a.shape[1] % 16 == mat_b.shape[1] % 16 == 0, "K and N must divide by 16")
        block_recipes, dtypes = (recipes[0][0], recipes[1][0]), (mat_a.dtype, mat_b.dtype)
        self.check_recipes(block_recipes, dtypes, bias is not None, output_dtype)
        if bias is not None:
            require(bias.dtype == output_dtype and output_dtype in HALVES, "bad bias dtype")
            require(bias.numel() == mat_b.shape[1], "bad bias size")
        if mat_a.is_meta:
            return mat_a.new_empty(len(mat_a), mat_b.shape[1], dtype=output_dtype)

        a, b = values_of(mat_a), values_of(mat_b.mT)
        a = a * scale_of_each_value(scales[0][0], recipes[0][0], swizzles[0][0], a.shape, False)
        b = b * scale_of_each_value(scales[1][0], recipes[1][0], swizzles[1][0], b.shape, True)
        y = a @ b.mT
        if len(recipes[0]) > 1 or len(recipes[1]) > 1:
            two_levels = [Scaling.BlockWise1x16, Scaling.TensorWise]
            require(recipes[0] == recipes[1] == two_levels, "only NVFP4 has two levels")
            assert self.version >= "2.14", "all streams share the buffer of the global scale"
            y = y * scales[0][1].item() * scales[1][1].item()
        return (y if bias is None else y + from_address(bias, mat_b.shape[1])).to(output_dtype)

    def scaled_grouped_mm(
        self, mat_a, mat_b, scale_a, scale_recipe_a, scale_b, scale_recipe_b, offs, **swizzles
    ):
        if as_list(scale_recipe_a)[0] in TILED_BLOCKS:
            require(scale_recipe_a == scale_recipe_b, "no such pair of recipes")
            return self.block_scaled_experts(
                mat_a, mat_b, scale_a, scale_b, scale_recipe_a, offs, **swizzles
            )
        return self.row_scaled_experts(
            mat_a, mat_b, scale_a, scale_recipe_a, scale_b, scale_recipe_b, offs
        )

    def block_scaled_experts(self, a, b, scales_a, scales_b, recipes, offs, swizzle_a, swizzle_b):
        """Each expert's scales of `a` start a tile, and its rows follow on from the last one's."""
        experts, depth, columns = b.shape
        require(self.capability // 100 == 10, "block-scaled experts are for SM100 only")
        require(a.dtype == b.dtype and a.dtype in (E4M3, FP4), "wrong element types")
        require(depth % 16 == columns % 16 == 0, "K and N must divide by 16")
        require(offs.dtype == torch.int32 and offs.shape == (experts,), "bad offsets")
        require(scales_a[0].dim() == 2 and len(scales_a[0]) >= len(a), "bad scales of a")
        require(scales_b[0].dim() == 2 and len(scales_b[0]) == experts, "bad scales of b")
        is_nvfp4 = recipes[0] == Scaling.BlockWise1x16
        require(recipes[1:] == [Scaling.TensorWise] * is_nvfp4, "only NVFP4 has two levels")
        gains = scales_a[1] * scales_b[1] if is_nvfp4 else torch.ones(experts)
        require(gains.shape == (experts,), "a global scale is needed for each expert")
        y = torch.full((len(a), columns), torch.nan, dtype=torch.bfloat16, device=a.device)
        if a.is_meta:
            return y
        start = first_scale = 0
        for expert, end in enumerate(offs.tolist()):
            x, w = values_of(a)[start:end], values_of(b[expert].mT)
            w = w * scale_of_each_value(scales_b[0][expert], recipes[0], swizzle_b, w.shape, True)
            tiles = scales_a[0][first_scale : first_scale + round_up(len(x), 128)]
            if len(x):
                x = x * scale_of_each_value(tiles, recipes[0], swizzle_a, x.shape, False)
                y[start:end] = x @ w.mT * gains[expert]
            start, first_scale = end, first_scale + len(tiles)
        return y

    def row_scaled_experts(self, mat_a, mat_b, scale_a, recipe_a, scale_b, recipe_b, offs):
        experts, depth, columns = mat_b.shape
        require(self.capability // 100 == 9, "row-scaled experts are for SM90 only")
        require(recipe_a == recipe_b == Scaling.RowWise, "no such pair of recipes")
        require(mat_a.dtype == mat_b.dtype == E4M3, "the operands must be e4m3")
        require(depth % 16 == columns % 16 == 0, "K and N must divide by 16")
        require(offs.dtype == torch.int32 and offs.shape == (experts,), "bad offsets")
        require(
            scale_a.shape == (len(mat_a),) and scale_b.shape == (experts, columns), "bad scales"
        )
        y = mat_a.new_full((len(mat_a), columns), torch.nan, dtype=torch.bfloat16)  # Unwritten.
        if mat_a.is_meta:
            return y
        a = values_of(mat_a) * from_address(scale_a, len(mat_a))[:, None]
        column_scales = from_address(scale_b, experts * columns).view(experts, columns, 1)
        edges = [0, *offs.tolist()]
        assert edges == sorted(edges) and edges[-1] <= len(a), "the kernel would leave x"
        for expert in range(experts):
            rows = slice(edges[expert], edges[expert + 1])
            y[rows] = a[rows] @ (values_of(mat_b[expert].mT) * column_scales[expert]).mT
        return y

    def int_mm(self, a, b):
        require(len(a) > 16, "_int_mm takes more than 16 rows")
        require(a.shape[1] % 8 == b.shape[1] % 8 == 0, "K and N must divide by 8")
        return CPU_INT_MM(a, b)

    def mm(self, a, b, out_dtype=None, **options):
        if out_dtype is None:
            return CPU_MM(a, b, **options)
        require(
            a.dtype == b.dtype and a.dtype in HALVES and out_dtype == torch.float32, "bad dtypes"
        )
        return CPU_MM(a.float(), b.float())
