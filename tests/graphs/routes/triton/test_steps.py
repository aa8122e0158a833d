"""Each way to multiply one tile, interpreted against float64, and compiled."""

import itertools

import numpy
import pytest
import torch
from cases import exact, meta
from triton_route import assert_close, compiled_for, on_device, product, uneven

import dtype_bridge as db

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")]
E5M2_BLOCKS = db.Scheme("e5m2", 128)
LARGE = db.Scheme("e4m3", 16, "e4m3", global_scale=True)


@pytest.mark.parametrize(
    ("scheme", "dtype", "gpu", "depth"),
    [
        # Several blocks in a tile, which are scaled before the dot.
        ("nvfp4", F16, "a100", 203),
        ("mxfp4", BF16, "a100", 192),
        ("mxfp4", F16, "a100", 203),
        ("mxfp6", F32, None, 203),
        ("mxfp8", BF16, "h100", 203),
        (db.Scheme("int2", 16), F32, None, 203),
        (db.Scheme("uint4", 16, zero_point=True), F32, None, 203),
        (db.Scheme("fp4", (16, 16), "e4m3", global_scale=True), BF16, "a100", 203),
        (db.Scheme("int8", (3, 16)), F32, None, 128),
        # One block in a tile, whose scale waits for the tile's sum.
        ("int4_group", F16, "a100", 300),
        (db.Scheme("int4", 64), BF16, "a100", 100),
        (db.Scheme("uint8", 64, zero_point=True), BF16, "a100", 203),
        (db.Scheme("e4m3", (16, 128)), F16, "a100", 300),
        # One block in a row.
        ("fp8_row", BF16, "a100", 203),
        ("mxfp4", F32, None, 21),
        (db.Scheme("int8", -1, zero_point=True), F16, "a100", 203),
        ("e5m2", BF16, "h100", 64),
    ],
    ids=str,
)
def test_the_general_step_takes_any_format_and_ragged_rows(scheme, dtype, gpu, depth):
    x, w = torch.randn(5, depth).to(dtype), db.quantize(uneven(37, depth), scheme)
    assert_close(product("general", x, w, (8, 32, 64), gpu=gpu), exact(x) @ exact(w).mT)


def test_a_short_last_tile_reads_nothing_of_the_next_row():
    w = db.quantize(torch.randn(3, 70), "fp8_row")
    w.data[1] = torch.nan
    y = product("general", torch.ones(1, 70), w, (8, 16, 64))
    assert y.isnan().tolist() == [[False, True, False]]


def test_scaled_codes_past_float16_take_the_global_scale_first():
    x, w = torch.randn(5, 100).half(), db.quantize(uneven(37, 100), LARGE)
    y = product("general", x, w, (8, 32, 64), gpu="a100")
    assert_close(y, exact(x) @ exact(w).mT, error=1e-3)


@pytest.mark.parametrize("depth", [130, 256])
def test_swizzled_scales_are_found_across_several_tiles(depth):
    x, w = torch.randn(3, depth), db.quantize(uneven(300, depth), "mxfp8", swizzle=True)
    assert_close(product("general", x, w, (4, 128, 128)), exact(x) @ exact(w).mT)


@pytest.mark.parametrize(
    ("element", "dtype", "decoder"),
    [
        *itertools.product(["fp4", "int4", "e4m3"], [F16, BF16], ["pairs"]),
        ("e4m3", F16, "gpu"),
        *itertools.product(["fp4", "e2m3", "int2", "e4m3"], [F32], [""]),
    ],
    ids=str,
)
def test_every_code_has_its_value_at_every_place_of_its_pack(element, dtype, decoder):
    """Each row of the weight has one code among zeros, since a NaN would spread along it."""
    bits = db.info(element).bits
    codes = torch.zeros(2**bits, 4, 16, dtype=torch.uint8)
    for place in range(4):
        codes[:, place, 8 + place] = torch.arange(2**bits)
    w = db.QuantizedTensor(db.pack(codes.view(-1, 16), bits), 1.0, element)
    x = torch.arange(1.0, 17.0)[None].to(dtype)
    y = product("general", x, w, (2, 4 * 2**bits, 16), decoder=decoder)
    values = numpy.arange(2**bits, dtype=numpy.uint8).view(db.library_type(element, "numpy"))
    expected = torch.from_numpy(values.astype(numpy.float64))[:, None] * torch.arange(9, 13)
    torch.testing.assert_close(y.view(-1, 4), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("scheme", "decoder", "swizzle"),
    [
        ("nvfp4", "pairs", False),
        ("nvfp4", "gpu", True),
        ("mxfp4", "pairs", True),
        ("mxfp4", "gpu", False),
        ("int4_group", "pairs", False),
        (db.Scheme("int4", -1), "pairs", False),
        ("fp8_group", "pairs", False),
        ("fp8_row", "gpu", False),
    ],
    ids=str,
)
def test_the_packed_step_decodes_in_ptx(scheme, decoder, swizzle):
    x, w = torch.randn(5, 320).to(BF16), db.quantize(uneven(37, 320), scheme, swizzle=swizzle)
    assert_close(product("packed", x, w, (8, 32, 64), decoder=decoder), exact(x) @ exact(w).mT)


@pytest.mark.parametrize("rows_first", [False, True])
@pytest.mark.parametrize(
    ("x_scheme", "w_scheme", "columns"),
    [
        ("fp8_group", "fp8_block", 200),
        (E5M2_BLOCKS, "fp8_group", 70),
        ("fp8_group", db.Scheme("e5m2", (32, 128)), 70),
    ],
    ids=str,
)
def test_fp8_blocks_scale_each_sum_by_both_operands(x_scheme, w_scheme, columns, rows_first):
    x, w = db.quantize(uneven(11, 384), x_scheme), db.quantize(uneven(columns, 384), w_scheme)
    y = product("fp8_blocks", x, w, (8, 64, 128), rows_first=rows_first)
    assert_close(y, exact(x) @ exact(w).mT)


@pytest.mark.parametrize(("x_scheme", "w_scheme"), [("int8_row", "int8"), ("fp8", "fp8_row")])
def test_whole_rows_are_summed_as_codes(x_scheme, w_scheme):
    x, w = db.quantize(uneven(5, 384), x_scheme), db.quantize(uneven(37, 384), w_scheme)
    assert_close(product("whole_rows", x, w, (8, 32, 128)), exact(x) @ exact(w).mT)


@pytest.mark.parametrize(
    ("x_scheme", "w_scheme", "swizzle"),
    [("nvfp4", "nvfp4", True), ("mxfp8", "mxfp4", False),
     ("mxfp4", db.Scheme("e5m2", 32, "e8m0"), True)],
    ids=str,
)  # fmt: skip
def test_block_scales_go_to_the_tensor_cores(x_scheme, w_scheme, swizzle):
    x = db.quantize(uneven(11, 384), x_scheme, swizzle=swizzle)
    w = db.quantize(uneven(37, 384), w_scheme, swizzle=swizzle)
    assert_close(product("dot_scaled", x, w, (8, 32, 128)), exact(x) @ exact(w).mT)


@pytest.mark.parametrize(("dtype", "first"), [(F16, 37), (BF16, 38)], ids=str)
@pytest.mark.parametrize("element", ["fp4", "int4", "e4m3", "e5m2", "e2m3", "int8"])
def test_every_code_has_its_value_in_a_whole_call(triton_device, element, dtype, first):
    bits = db.info(element).bits
    codes = torch.zeros(2**bits, 64, dtype=torch.uint8)
    codes[:, first], codes[:, first + 1] = torch.arange(2**bits), torch.arange(2**bits)
    w = db.QuantizedTensor(db.pack(codes, bits), 1.0, element).to(triton_device)
    with on_device(triton_device):
        x = torch.ones(1, 64, dtype=dtype, device=triton_device)
        y = db.linear(x, w, out_dtype=torch.float32, route="triton")
    expected = 2 * db.decode(codes[:, first], element)
    torch.testing.assert_close(y[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "x_kind", "scheme", "depth"),
    [
        ("l40s", F16, "nvfp4", 300),
        ("l40s", BF16, "int4_group", 300),
        ("l40s", F16, "mxfp8", 300),
        ("a100", BF16, "fp8_block", 300),
        ("l40s", F32, "mxfp6", 300),
        ("l40s", BF16, "uint8", 300),
        ("l40s", F16, db.Scheme("e5m2", 32, "e8m0"), 300),
        ("l40s", BF16, db.Scheme("uint4", 16, zero_point=True), 300),
        ("l40s", F16, db.Scheme("int4", 16, "e5m3", global_scale=True), 300),
        ("l40s", BF16, "fp4", 300),
        ("l40s", BF16, "mxfp4", 320),
    ],
    ids=str,
)
def test_every_decoder_compiles_for_experts(gpu, x_kind, scheme, depth):
    w = meta(scheme, 6, 200, depth, batch_dims=1)
    graph = db.graph(db.grouped_linear, meta(x_kind, 20, depth), w, meta(torch.int32, 6))
    assert compiled_for(gpu, graph).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.compiles
@pytest.mark.parametrize(("scheme", "instruction"), [("int8", "s8.s8"), ("fp8", "e4m3.e4m3")])
def test_whole_rows_use_the_8_bit_instruction(scheme, instruction):
    graph = db.graph(db.linear, meta(scheme, 3, 512), meta(scheme, 256, 512), out_dtype=BF16)
    assert instruction in compiled_for("l40s", graph).asm["ptx"]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "scheme", "instruction"),
    [
        ("b200", "nvfp4", "block_scale"),
        ("b200", "mxfp8", "block_scale"),
        ("rtx5090", "nvfp4", "block_scale"),
        ("rtx5090", "mxfp8", "block_scale"),
        ("rtx5090", "mxfp4", "block_scale"),
        ("h100", "fp8_group", "e4m3.e4m3"),
    ],
)
def test_native_experts_use_the_low_precision_instruction(gpu, scheme, instruction):
    operands = meta(scheme, 64, 512), meta(scheme, 8, 256, 512, batch_dims=1), meta(torch.int32, 8)
    ptx = compiled_for(gpu, db.graph(db.grouped_linear, *operands)).asm["ptx"]
    assert any("mma" in line and instruction in line for line in ptx.splitlines())
