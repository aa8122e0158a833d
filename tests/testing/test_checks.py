"""The checks pass right results, and name each mistake. They are made here, on the bytes."""

import pytest
import torch

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.tensors.schemes import PRESETS

M, N, K = 256, 256, 544


def with_parts(q, **parts):
    fields = {"data": q.data, "scale": q.scale, "global_scale": q.global_scale} | parts
    return db.QuantizedTensor(scheme=q.scheme, shape=q.shape, **fields)


def filled(scales, size):
    """What a kernel finds in and after a buffer."""
    flat = scales.view(torch.uint8).flatten()
    return torch.cat([flat, torch.full((size,), 120, dtype=torch.uint8)])[:size]


def as_tiles(q, scales):
    return with_parts(q, scale=filled(scales, q.scales_as("128x4").numel()), swizzled=True)


def swapped_nibbles(q):
    codes = q.data.view(torch.uint8)
    return with_parts(q, data=codes >> 4 | codes << 4)


MISTAKES = {
    "plain_scales_read_as_tiles": lambda q: as_tiles(q, q.scale),
    "tiles_read_as_plain": lambda q: with_parts(
        q, scale=filled(q.scales_as("128x4"), q.scale.numel()).view(q.scale.shape)
    ),
    "wrong_tile_size": lambda q: as_tiles(q, q.scales_as("8x4")),
    "nibbles_swapped": swapped_nibbles,
    "global_scale_dropped": lambda q: with_parts(q, global_scale=1.0),
    "global_scale_inverted": lambda q: with_parts(q, global_scale=1 / q.global_scale),
    "e8m0_bias": lambda q: with_parts(q, scale=q.scale.view(torch.uint8) + 1),
}


def scheme_for(cause):
    return "mxfp4" if cause == "e8m0_bias" else "nvfp4"


def product(a, w, dtype=torch.bfloat16):
    return (a.dequantize(torch.float32) @ w.dequantize(torch.float32).mT).to(dtype)


def cause_of(check, *arguments):
    with pytest.raises(testing.Mismatch, match=r"The first is at \(\d+, \d+") as caught:
        check(*arguments)
    return caught.value.cause


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", [*PRESETS, ("mxfp8", "mxfp4"), db.Scheme("e5m2", 32, "e8m0")], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_right_product_passes_and_one_that_is_a_little_off_does_not(scheme, dtype):
    a, b = testing.operands(scheme, 37, 130, K)
    c = db.matmul(a, b, out_dtype=dtype)
    testing.assert_product(c, a, b)
    testing.assert_product(product(a, b.mT, dtype), a, b)
    for wrong in (
        torch.zeros_like(c),
        c * (1 + 3 * db.info(dtype).eps + 1e-3),
        c.masked_fill(c == c.max(), torch.nan),
    ):
        assert cause_of(testing.assert_product, wrong, a, b) is None


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "mxfp6", "fp8_group", "int4_group"])
def test_operands_have_every_code_and_no_equal_neighbours_among_their_scales(scheme):
    a, b = testing.operands(scheme, 64, 48, 512, seed=3)
    assert (a.shape, b.shape, a.axis, b.axis) == ((64, 512), (512, 48), 1, 0)
    bits = db.info(a).bits
    numbers = db.decode(torch.arange(2**bits, dtype=torch.uint8), a.element_type).isfinite().sum()
    for q in a, b.mT:
        assert len(db.unpack(q.data.view(torch.uint8), bits).unique()) == numbers
        assert q.scale.float().diff(dim=0).all() and q.scale.float().diff(dim=1).all()
    testing.assert_equal(a, testing.operands(scheme, 64, 48, 512, seed=3)[0])
    assert (
        cause_of(testing.assert_equal, a, testing.operands(scheme, 64, 48, 512, seed=4)[0]) is None
    )


@pytest.mark.slow
@pytest.mark.parametrize("cause", MISTAKES)
@pytest.mark.parametrize("where", ["a", "b", "ab"])
@pytest.mark.parametrize("sizes", [(M, N, K), (200, 200, 288)])
def test_a_mistake_in_reading_an_operand_is_named(cause, where, sizes):
    a, b = testing.operands(scheme_for(cause), *sizes)
    left = MISTAKES[cause](a) if "a" in where else a
    right = MISTAKES[cause](b.mT) if "b" in where else b.mT
    if (cause, where) == ("nibbles_swapped", "ab"):  # The same pairs meet.
        testing.assert_product(product(left, right), a, b)
    else:
        assert cause_of(testing.assert_product, product(left, right), a, b) == cause


def test_a_read_past_a_small_buffer_is_named_if_zeros_lie_there():
    a, b = testing.operands("nvfp4", 16, 16, K)
    memory = torch.zeros_like(a.scales_as("128x4").view(torch.uint8))
    memory[: a.scale.numel()] = a.scale.view(torch.uint8).flatten()
    c = product(as_tiles(a, memory), b.mT)
    assert cause_of(testing.assert_product, c, a, b) == "plain_scales_read_as_tiles"


@pytest.mark.parametrize("rows", [M, 128])
def test_exchanged_scales_are_named(rows):
    a, b = testing.operands("mxfp8", rows, N, K)
    c = product(as_tiles(a, b.scales_as("128x4")), as_tiles(b.mT, a.scales_as("128x4")))
    assert cause_of(testing.assert_product, c, a, b) == "scales_exchanged"


@pytest.mark.parametrize(("depth", "summed"), [(544, 512), (512, 384), (512, 256), (4128, 4096)])
def test_a_dropped_end_of_k_is_named(depth, summed):
    a, b = testing.operands("nvfp4", 64, 64, depth)
    c = product(a[:, :summed], b.mT[:, :summed])
    assert cause_of(testing.assert_product, c, a, b) == "k_tail_dropped"


def test_a_mistake_is_named_in_a_batch_with_a_plain_operand():
    x, (_, b) = torch.randn(3, 5, K), testing.operands("nvfp4", 1, N, K)
    c = x @ swapped_nibbles(b.mT).dequantize().mT
    assert cause_of(testing.assert_product, c, x, b) == "nibbles_swapped"


def test_a_kernel_may_declare_coarser_arithmetic():
    a, b = testing.operands("nvfp4", 64, 64, K)
    c = a.dequantize(torch.bfloat16).float() @ b.dequantize(torch.bfloat16).float()
    testing.assert_product(c, a, b, upcast="bf16")
    testing.assert_product(c, a, b, accumulator_bits=14)
    assert cause_of(testing.assert_product, c, a, b) is None


def spread(*shape):
    return (
        torch.randn(shape) * torch.randn(shape[0], 1).mul(2).exp2() * torch.randn(shape[1]).exp2()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "rule"),
    [
        *[(name, None) for name in PRESETS],
        *[("mxfp4", rule) for rule in ("floor", "even", "search")],
        ("mxfp8", "floor"),
        ("nvfp4", "search"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_rounding_passes_and_a_wrong_one_does_not(scheme, rule, dtype):
    x = spread(200, 300).to(dtype)
    x[3], x[5, 7] = 0, torch.inf if PRESETS[scheme].block else 1
    q = db.quantize(x, scheme, scale_rule=rule)
    testing.assert_quantized(q, x)
    for wrong in x * 1.1, torch.zeros_like(x):
        with pytest.raises(testing.Mismatch):
            testing.assert_quantized(db.quantize(wrong, scheme), x)
    with pytest.raises(testing.Mismatch, match="nearer code"):
        testing.assert_quantized(db.quantize(x, scheme, rounding="stochastic"), x)


def test_torchaos_rounding_passes():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    x = spread(64, 256).bfloat16()
    testing.assert_quantized(db.from_torchao(MXTensor.to_mx(x, torch.float8_e4m3fn)), x)


def test_a_tie_may_go_either_way():
    x = torch.tensor([[6.0, 2.5] * 16])  # 2.5 lies between the codes 4 and 5, which are 2 and 3.
    for code in 4, 5:
        codes = torch.full((1, 16), 7 | code << 4, dtype=torch.uint8)
        testing.assert_quantized(
            db.QuantizedTensor(codes, torch.tensor([[127]], dtype=torch.uint8), "mxfp4"), x
        )


@pytest.mark.parametrize("factor", [0.5, 1e5])
def test_a_scale_that_does_not_suit_its_values_is_refused(factor):
    x = spread(8, 64)
    q = db.quantize(x, "fp8", scale=x.abs().max() / 448 * factor)
    testing.assert_quantized(q, x, check_scales=False)
    with pytest.raises(testing.Mismatch, match="scale that clips"):
        testing.assert_quantized(q, x)


@pytest.mark.parametrize("cause", [cause for cause in MISTAKES if cause != "global_scale_dropped"])
def test_a_quantizers_mistake_is_named(cause):
    x = spread(M, K)
    right = db.quantize(x, scheme_for(cause))
    wrong = MISTAKES[cause](right)
    assert cause_of(testing.assert_quantized, wrong, x) == cause
    assert cause_of(testing.assert_equal, wrong, right) == cause


def test_a_quantizer_that_leaves_the_global_scale_out_is_named():
    x = spread(M, K)
    wrong = with_parts(db.quantize(x, "nvfp4", global_scale=1.0), global_scale=0.01)
    assert cause_of(testing.assert_quantized, wrong, x) == "global_scale_dropped"


def test_equality_looks_past_layouts_and_sees_one_code():
    q = db.quantize(spread(200, 96), "nvfp4")
    testing.assert_equal(q, q.swizzle())
    other = q.clone()
    other.data.view(torch.uint8)[7, 3] ^= 0x10
    with pytest.raises(
        testing.Mismatch, match=r"1 of 19200 values differ. The first is at \(7, 7\)"
    ):
        testing.assert_equal(q, other)
    with pytest.raises(testing.Mismatch, match="another scheme"):
        testing.assert_equal(q, db.quantize(q, "mxfp8"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: testing.assert_product(torch.ones(4, 8), a, b.mT), "w.mT"),
        (lambda a, b: testing.assert_product(torch.ones(4, 8, device="meta"), a, b), "no values"),
        (lambda a, b: testing.assert_product(a, a, b), "assert_quantized"),
        (lambda a, b: testing.assert_equal(a, a.dequantize()), "must be a QuantizedTensor"),
        (lambda a, b: testing.operands("nvfp4", -1, 2, 3), "whole numbers"),
    ],
)
def test_bad_input_is_no_mismatch(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call(*testing.operands("mxfp8", 4, 8, 32))
