"""The arguments of scaled_mm, against torch's own results and the layouts that cuBLASLt reads."""

import pytest
import torch
from helpers import raw
from torch.nn import functional
from torchao.prototype.mx_formats.utils import from_blocked

import dtype_bridge as db

PAIRS = [
    ("fp8", "fp8"), ("e5m2", "fp8"), ("fp8_row", "fp8_row"), ("fp8", "fp8_row"), ("fp8_row", "fp8"),
    ("fp8_group", "fp8_block"), ("fp8_block", "fp8_group"), ("fp8_group", "fp8_group"),
    ("fp8_block", "fp8_block"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"),
    (db.Scheme("fp4", 16, "e4m3"), db.Scheme("fp4", 16, "e4m3")),
    (db.Scheme("fp4", 16, "e4m3"), "nvfp4"),
]  # fmt: skip


every_pair = pytest.mark.parametrize("pair", PAIRS, ids="{0[0]}-{0[1]}".format)


every_size = pytest.mark.parametrize(
    "size", [(200, 256, 384), (1, 128, 640), (4, 16, 100)], ids=str
)


def varied(*shape):
    return torch.randn(shape) * 2 ** torch.randn(*shape[:-1], 1) * 2 ** torch.randn(shape[-1])


def operands(pair, size, device="cpu"):
    (m, n, k), (first, second) = size, pair
    return db.quantize(varied(m, k).to(device), first), db.quantize(
        varied(n, k).to(device), second
    ).mT


def as_cublas_reads(matrix, scales, recipes):
    """The values of [rows, K], by the shapes and strides that torch's CUDA kernels demand."""
    assert matrix.is_contiguous() and matrix.shape[1] % 16 == 0
    scales, recipes = (x if isinstance(x, list) else [x] for x in (scales, recipes))
    values = torch.from_numpy(db.to_numpy(matrix).astype("float64"))
    rows, depth = values.shape
    for scale, recipe in zip(scales, recipes, strict=True):
        if recipe.name in ("TensorWise", "RowWise"):
            grid, height, width = scale.reshape(-1, 1).expand(rows, 1), 1, depth
        elif recipe.name == "BlockWise1x128":
            assert scale.shape == (rows, -(-depth // 128)) and scale.stride() == (1, rows)
            grid, height, width = scale, 1, 128
        elif recipe.name == "BlockWise128x128":
            padded = -(-depth // 512) * 4
            assert scale.shape == (padded, -(-rows // 128)) and scale.stride() == (1, padded)
            grid, height, width = scale.mT, 128, 128
        else:
            height, width = 1, int(recipe.name.split("x")[1])
            grid = from_blocked(raw(scale), rows, -(-depth // width)).view(scale.dtype).float()
        values = (
            values
            * torch.kron(grid.double().contiguous(), torch.ones(height, width))[:rows, :depth]
        )
    return values


@pytest.mark.slow
@every_pair
@every_size
def test_scaled_mm_args_hold_the_product_in_the_kernels_layout(pair, size):
    a, b = operands(pair, size)
    given = db.scaled_mm_args(a, b)
    left = as_cublas_reads(given["mat_a"], given["scale_a"], given["scale_recipe_a"])
    right = as_cublas_reads(given["mat_b"].mT, given["scale_b"], given["scale_recipe_b"])
    expected = a.dequantize(torch.float64) @ b.dequantize(torch.float64)
    torch.testing.assert_close(left @ right.mT, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.newest_torch  # Its scaled_mm runs on the CPU and on meta tensors.
@every_pair
@every_size
def test_scaled_mm_takes_its_arguments(pair, size):
    a, b = operands(pair, size)
    given = db.scaled_mm_args(a, b)
    expected = a.dequantize(torch.float64) @ b.dequantize(torch.float64)
    on_meta = functional.scaled_mm(**db.scaled_mm_args(a.to("meta"), b.to("meta")))
    assert on_meta.shape == expected.shape
    try:
        y = functional.scaled_mm(**given)
    except (ValueError, RuntimeError) as error:
        # These come after torch's checks of the arguments, where the CPU has no kernel.
        assert "Block" in str(given["scale_recipe_a"])
        assert str(error).startswith(("CPU does not support swizzle", "Invalid scaling conf"))
    else:
        torch.testing.assert_close(y.double(), expected, rtol=1e-4, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", PAIRS, ids="{0[0]}-{0[1]}".format)
def test_scaled_mm_takes_them_on_a_card(pair):
    a, b = operands(pair, (256, 256, 384), "cuda")
    given, capability = db.scaled_mm_args(a, b), torch.cuda.get_device_capability()
    recipe = str(given["scale_recipe_a"])
    majors = [9] if "128" in recipe else [10] if "Block" in recipe else [9, 10, 12]
    if capability[0] not in majors:
        pytest.skip("this GPU has no such kernel")
    expected = a.dequantize() @ b.dequantize()
    y = functional.scaled_mm(**given | {"output_dtype": torch.bfloat16})
    assert (y - expected).norm() < 0.01 * expected.norm()


Q = db.quantize(torch.ones(32, 64), "mxfp8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.scaled_mm_args(Q, Q), "w.mT"),
        (lambda: db.scaled_mm_args(Q.mT, Q), "along K"),
        (lambda: db.scaled_mm_args(Q, db.quantize(Q, "mxfp4").mT), "mxfp8 times mxfp4"),
        (lambda: db.scaled_mm_args(torch.ones(4, 64), Q.mT), "float32 times"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()
