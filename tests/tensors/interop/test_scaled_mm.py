"""The arguments of scaled_mm, against torch's own results and the layouts that cuBLASLt reads."""

from unittest import mock

import pytest
import torch
from helpers import raw
from torch.nn import functional
from torchao.prototype.mx_formats.utils import from_blocked

import dtype_bridge as db
from dtype_bridge.tensors.interop import scaled_mm

PAIRS = [
    ("fp8", "fp8"), ("e5m2", "fp8"), ("fp8_row", "fp8_row"), ("fp8", "fp8_row"), ("fp8_row", "fp8"),
    ("fp8_group", "fp8_block"), ("fp8_block", "fp8_group"), ("fp8_group", "fp8_group"),
    ("fp8_block", "fp8_block"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"),
    (db.Scheme("fp4", 16, "e4m3"), db.Scheme("fp4", 16, "e4m3")),
    (db.Scheme("fp4", 16, "e4m3"), "nvfp4"),
]  # fmt: skip


every_pair = pytest.mark.parametrize("pair", PAIRS, ids="{0[0]}-{0[1]}".format)


every_size = pytest.mark.parametrize(
    "size", [(136, 144, 384), (1, 128, 640), (4, 16, 100)], ids=str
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
def test_scaled_mm_takes_them_on_a_gpu(pair):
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
        (lambda: db.scaled_mm_args(Q[:, :32], Q.mT), "w.mT"),
        (lambda: db.scaled_mm_args(Q[0], Q.mT), "w.mT"),
        (lambda: db.scaled_mm_args(Q.reshape(2, 16, 64), Q[:16]), "a batch as"),
        (lambda: db.scaled_mm_args(Q.to("meta"), Q.mT), "on one device"),
        (lambda: db.scaled_mm_args(Q, [1.0]), "b must be a torch.Tensor"),
        (lambda: db.scaled_mm_args(Q, torch.ones(64, 4)), "times torch.float32"),
        (lambda: db.scaled_mm_args(Q.mT, Q), "along K"),
        (lambda: db.scaled_mm_args(Q, db.quantize(Q, "mxfp4").mT), "mxfp8 times mxfp4"),
        (lambda: db.scaled_mm_args(torch.ones(4, 64), Q.mT), "float32 times"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


def ones(scheme, shape=(5, 160), dtype=torch.float32, **options):
    return db.quantize(torch.ones(shape, dtype=dtype), scheme, **options)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("fp8", "e5m2", ("TensorWise", "TensorWise")),
        ("e5m2", "fp8", ("TensorWise", "TensorWise")),
        ("fp8", "fp8_row", ("RowWise", "RowWise")),
        ("fp8_row", "fp8_row", ("RowWise", "RowWise")),
        ("fp8_block", "fp8_block", ("BlockWise1x128", "BlockWise128x128")),
        ("fp8_block", "fp8_group", ("BlockWise128x128", "BlockWise1x128")),
        ("fp8_group", "fp8_group", ("BlockWise1x128", "BlockWise1x128")),
        ("mxfp4", "mxfp4", ("BlockWise1x32", "BlockWise1x32")),
        ("nvfp4", "nvfp4", ("BlockWise1x16", "BlockWise1x16")),
        ("e5m2", "e5m2", None),
        ("int8", "fp8", None),
        ("fp8", "int8", None),
        ("fp8", "fp8_block", None),
        ("fp8_group", "fp8_row", None),
        ("mxfp4", "mxfp8", None),
        ("mxfp4", "nvfp4", None),
        ("mxfp6", "mxfp6", None),
    ],
)
def test_the_recipes_of_each_pair(left, right, expected):
    assert scaled_mm.recipes(ones(left), ones(right)) == expected


def test_a_scale_for_each_row_of_a_batch_is_a_row_scale_but_a_global_one_is_not():
    assert scaled_mm.recipes(ones("fp8", batch_dims=1), ones("fp8")) == ("RowWise", "RowWise")
    assert scaled_mm.recipes(ones("nvfp4", batch_dims=1), ones("nvfp4")) is None


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("start", "is_shared"), [(0, True), (12, True), (2, False), (13, False)])
def test_a_matrix_is_copied_only_if_it_starts_off_16_bytes(device, start, is_shared):
    matrix = torch.arange(60.0, device=device)[start : start + 15].view(3, 5)
    assert (scaled_mm.row_major(matrix) is matrix) is is_shared
    assert (scaled_mm.row_major(matrix, 5) is matrix) is is_shared
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        assert scaled_mm.row_major(matrix) is matrix


@pytest.mark.parametrize(("start", "is_shared"), [(8, False), (48, True)])
def test_the_address_counts_even_where_the_offset_is_zero(start, is_shared):
    memory = torch.zeros(99, dtype=torch.uint8).numpy()
    matrix = torch.from_numpy(memory[start : start + 15].reshape(3, 5))
    assert (scaled_mm.row_major(matrix) is matrix) is is_shared


def test_a_row_major_matrix_has_the_strides_of_one_and_zeros_for_padding():
    matrix = torch.arange(6.0).view(3, 2).mT
    assert scaled_mm.row_major(matrix).stride() == (3, 1)
    assert scaled_mm.row_major(matrix, 5).tolist() == [[0, 2, 4, 0, 0], [1, 3, 5, 0, 0]]
    for thin, strides in (torch.ones(1, 5).mT, (1, 1)), (torch.ones(5, 1).mT, (5, 1)):
        viewed = scaled_mm.row_major(thin)
        assert (viewed.stride(), viewed.data_ptr()) == (strides, thin.data_ptr())
    assert scaled_mm.aligned_vector(matrix).tolist() == [0, 2, 4, 1, 3, 5]


@pytest.mark.parametrize(
    ("pair", "shapes", "swizzle"),
    [
        (("fp8", "fp8"), [(1, 1), (1, 1)], "NO_SWIZZLE"),
        (("fp8", "fp8_row"), [(5, 1), (1, 7)], "NO_SWIZZLE"),
        (("fp8_group", "fp8_block"), [(5, 4), (4, 1)], "NO_SWIZZLE"),
        (("mxfp8", "mxfp8"), [(2048,), (2048,)], "SWIZZLE_32_4_4"),
    ],
)
def test_each_scale_has_the_shape_and_swizzle_of_its_recipe(pair, shapes, swizzle):
    given = db.scaled_mm_args(*operands(pair, (5, 7, 490)))
    assert (given["mat_a"].shape, given["mat_b"].shape) == ((5, 496), (496, 7))
    assert [given["scale_a"].shape, given["scale_b"].shape] == shapes
    assert given["swizzle_a"].name == given["swizzle_b"].name == swizzle


def test_codes_that_fit_are_not_copied_and_a_missing_global_scale_is_one():
    a, b = operands(("nvfp4", db.Scheme("fp4", 16, "e4m3")), (5, 7, 96))
    given = db.scaled_mm_args(a, b)
    assert (given["mat_a"].data_ptr(), given["mat_b"].data_ptr()) == (
        a.data.data_ptr(),
        b.data.data_ptr(),
    )
    assert [given[name][1].tolist() for name in ("scale_a", "scale_b")] == [[a.global_scale], [1]]
    assert [each.name for each in given["swizzle_b"]] == ["SWIZZLE_32_4_4", "NO_SWIZZLE"]


def test_plain_fp8_has_a_scale_of_one_and_gives_bfloat16():
    a = torch.ones(5, 16).to(torch.float8_e4m3fn)
    given = db.scaled_mm_args(a, a.mT)
    assert (given["scale_a"].item(), given["output_dtype"]) == (1, torch.bfloat16)


@pytest.mark.parametrize(
    ("capability", "recipe"),
    [
        (0, "BlockWise1x128"),
        (900, "BlockWise1x128"),
        (1000, "BlockWise1x32"),
        (1200, "BlockWise1x32"),
    ],
)
def test_powers_of_two_are_restated_for_the_gpus_tensor_cores(monkeypatch, capability, recipe):
    monkeypatch.setattr(scaled_mm, "capability_of", lambda device: capability)
    q = ones(db.Scheme("e4m3", 128, "e8m0"))
    given = db.scaled_mm_args(q, q.mT)
    assert given["scale_recipe_a"].name == given["scale_recipe_b"].name == recipe


@pytest.mark.parametrize(
    ("scheme", "capability", "is_new_torch", "dtype", "expected"),
    [
        ("mxfp4", 0, True, torch.float16, torch.float16),
        ("mxfp4", 1000, True, torch.float16, torch.bfloat16),
        ("nvfp4", 1000, False, torch.float16, torch.float16),
        ("mxfp8", 1000, False, torch.float64, torch.float32),
        ("fp8_row", 890, False, torch.float32, torch.bfloat16),
        ("fp8_row", 900, False, torch.float32, torch.float32),
        ("fp8_row", 1000, False, torch.float32, torch.bfloat16),
        ("fp8_row", 1000, True, torch.float32, torch.float32),
        ("fp8", 1000, False, torch.float32, torch.float32),
    ],
)
def test_the_output_has_the_inputs_dtype_where_torch_writes_that(
    monkeypatch, scheme, capability, is_new_torch, dtype, expected
):
    monkeypatch.setattr(scaled_mm, "capability_of", lambda device: capability)
    monkeypatch.setattr(scaled_mm, "cutlass_row_scaling_writes_any_dtype", lambda: is_new_torch)
    q = ones(scheme, dtype=dtype)
    assert db.scaled_mm_args(q, q.mT)["output_dtype"] == expected
