import numpy as np
import pytest
import torch
from helpers import SCHEMES, WIDE, assert_same_quantized, python_with_peak, raw, sqnr
from hypothesis import given
from strategies import quantize_calls, repeatably
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS

every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def block(*values):
    return torch.tensor([*values] + [0.0] * (32 - len(values)))


@pytest.mark.parametrize(("rule", "mode"), [("up", "RCEIL"), ("floor", "FLOOR"), ("even", "EVEN")])
@pytest.mark.parametrize(
    ("element", "theirs"),
    [
        ("e4m3", torch.float8_e4m3fn),
        ("e5m2", torch.float8_e5m2),
        ("e2m3", "fp6_e2m3"),
        ("e3m2", "fp6_e3m2"),
        ("e2m1", torch.float4_e2m1fn_x2),
    ],
)
def test_mx_bytes_are_torchaos(element, theirs, rule, mode):
    x = torch.randn(128, 512) * torch.logspace(-6, 6, 128)[:, None]
    scale, data = mx_tensor.to_mx(x, theirs, 32, ScaleCalculationMode[mode])
    q = db.quantize(x, db.Scheme(element, 32, "e8m0"), scale_rule=rule)
    assert torch.equal(raw(q.scale), raw(scale))
    assert torch.equal(db.unpack(q.data, 6) if "fp6" in str(theirs) else raw(q.data), raw(data))


@pytest.mark.parametrize("swizzle", [False, True])
def test_nvfp4_bytes_are_torchaos(swizzle):
    x = torch.randn(256, 1024)
    second = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    theirs = nvfp4_tensor.NVFP4Tensor.to_nvfp4(
        x, per_tensor_scale=second, is_swizzled_scales=swizzle
    )
    q = db.quantize(x, "nvfp4", swizzle=swizzle)
    assert q.global_scale == second
    assert torch.equal(raw(q.scale).flatten(), raw(theirs.scale).flatten())
    assert torch.equal(raw(q.data), raw(theirs.qdata))


@pytest.mark.parametrize(("scheme", "top"), [("fp8", 448), ("int8", 127)])
@pytest.mark.parametrize("axis", [None, 0, -1, (1, 2, 3)])
def test_float32_scales_are_the_largest_magnitude_over_the_top_code(scheme, top, axis):
    x = torch.randn(6, 5, 3, 3)
    scale = (x.abs().max() if axis is None else x.abs().amax(axis, keepdim=True)) / top
    q = db.quantize(x, scheme) if axis is None else db.quantize(x, f"{scheme}_row", axis)
    codes = (x / scale).round() if scheme == "int8" else (x / scale).to(torch.float8_e4m3fn).float()
    assert torch.equal(q.scale, scale)
    assert torch.equal(q.data.float(), codes)
    assert torch.equal(q.dequantize(), codes * scale)


def test_tiles_cover_a_ragged_matrix():
    x = torch.randn(2, 130, 200)
    largest = torch.nn.functional.max_pool2d(x.abs(), 128, ceil_mode=True)
    assert torch.equal(db.quantize(x, "fp8_block").scale, largest / 448)


def test_uint8_is_affine():
    q = db.quantize(torch.tensor([-1.0, 0.0, 0.5, 3.0]) * 255 / 4, "uint8")
    assert (q.scale, q.zero_point, q.data.tolist()) == (1, 64, [0, 64, 96, 255])


def test_int4_is_twos_complement_with_the_first_value_low():
    q = db.quantize(torch.tensor([1.0, -2.0, 7.0]), "int4_group")
    assert (q.scale.tolist(), q.data.tolist()) == ([1], [0xE1, 0x07])


def test_known_mx_blocks():
    assert db.quantize(block(500), "mxfp8").dequantize()[0] == 512
    assert db.quantize(block(500), "mxfp8", scale_rule="floor").dequantize()[0] == 448
    assert raw(db.quantize(block(3, -1), "mxfp4").scale).tolist() == [126]


@every_scheme
def test_zeros_give_zeros_and_finite_scales(scheme):
    q = db.quantize(torch.zeros(4, 64), scheme)
    assert torch.equal(q.dequantize(), torch.zeros(4, 64))
    assert db.cast(q.scale, "fp32").isfinite().all()
    assert q.global_scale is None or q.global_scale.isfinite()


@every_scheme
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("shape", [(), (7,), (3, 40), (0, 32), (32, 0), (2, 0, 5), (2, 3, 4, 5, 6)])
def test_any_shape_comes_back(scheme, shape, device):
    for dtype in WIDE:
        x = torch.full(shape, 3, dtype=dtype, device=device)
        back = db.quantize(x, scheme).dequantize()
        assert (back.shape, back.dtype, back.device) == (x.shape, x.dtype, x.device)
        if device == "cpu":
            torch.testing.assert_close(back, x, rtol=0.04, atol=0)


@pytest.mark.slow
@given(quantize_calls())
def test_strides_change_nothing(call):
    x, scheme, options = call
    assert_same_quantized(*(repeatably(t, scheme, options) for t in (x, x.contiguous())))


@pytest.mark.slow
@given(quantize_calls())
def test_finite_stays_finite_and_zero_stays_zero(call):
    x, scheme, options = call
    x = x.nan_to_num()
    back = db.quantize(x, scheme, **options).dequantize()
    assert back.isfinite().all()
    assert (back[x == 0] == 0).all()


@every_scheme
def test_another_axis_is_the_transpose(scheme):
    x = torch.randn(3, 70, 40)
    q = db.quantize(x.mT.contiguous(), scheme, axis=1)
    assert_same_quantized(q, db.quantize(x, scheme).mT)
    assert torch.equal(q.dequantize(), db.quantize(x, scheme).dequantize().mT)


@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_spoils_its_own_block_alone(scheme, special):
    x = torch.randn(256, 256)
    x[0, 0] = 0
    expected = db.quantize(x, scheme).dequantize()
    x[0, 0] = special
    rows, columns = (1, *(PRESETS[scheme].block or (256, 256)))[-2:]
    expected[:rows, : 256 if columns == -1 else columns] = torch.nan
    actual = db.quantize(x, scheme).dequantize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("exponent", [-110, -70, 60, 124])
def test_accuracy_does_not_depend_on_magnitude(scheme, exponent):
    x = torch.randn(64, 256)
    scaled = db.quantize(x * 2.0**exponent, scheme).dequantize().double() * 2.0**-exponent
    assert sqnr(x, scaled) == pytest.approx(sqnr(x, db.quantize(x, scheme).dequantize()), abs=0.01)


@pytest.mark.parametrize(("scheme", "size", "target"), [("nvfp4", 16, 21.7), ("mxfp4", 32, 19.0)])
def test_search_reaches_its_target_and_harms_no_block(scheme, size, target):
    x = torch.randn(1024, 1024)
    usual, found = (db.quantize(x, scheme, scale_rule=r).dequantize() for r in (None, "search"))
    assert sqnr(x, found) >= target
    before, after = ((y - x).double().square().view(-1, size).sum(1) for y in (usual, found))
    assert (after <= before).all()


def test_under_a_given_scale_each_value_saturates_alone():
    scale = torch.tensor(0.5)
    q = db.quantize(torch.tensor([1, 1e9, -torch.inf, torch.nan]), "fp8", scale=scale)
    scale.zero_()
    assert q.dequantize().nan_to_num(7).tolist() == [1, 224, -224, 7]


def test_one_number_fixes_the_global_scale_of_nvfp4():
    q = db.quantize(block(12, 1), "nvfp4", scale=0.25)
    assert (q.global_scale, q.scale[0].float(), q.dequantize()[:2].tolist()) == (0.25, 8, [12, 1])


@every_scheme
def test_a_tensors_own_scales_reproduce_it(scheme):
    x = torch.randn(130, 70)
    q = db.quantize(x, scheme, axis=0)
    fixed = {"scale": q.scale, "global_scale": q.global_scale, "zero_point": q.zero_point}
    assert_same_quantized(db.quantize(x, scheme, axis=0, **fixed), q)


@pytest.mark.slow
def test_peak_memory_is_the_output():
    code = """
        import torch, dtype_bridge as db
        x = torch.empty(2**14, 2**12, dtype=torch.bfloat16).fill_(1)
        db.quantize(x[:2], "nvfp4")
        print(peak_bytes_of(lambda: db.quantize(x, "nvfp4")) / (x.numel() * 9 / 16))
    """
    assert 0.85 < float(python_with_peak(code)) < 1.15


X = torch.ones(4, 64)


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"fp8", "int8", "uint8"}))
def test_a_scheme_given_as_a_type_points_to_quantize(name):
    with pytest.raises(db.UnknownTypeError, match="Use quantize"):
        db.cast(X, name)


def test_a_scale_may_be_a_numpy_number():
    q = db.quantize(X, "uint8", scale=np.float32(0.5), zero_point=np.uint8(3))
    assert q.data.unique().item() == 5
    again = db.QuantizedTensor(q.data, np.float32(0.5), "uint8", zero_point=np.int64(3))
    assert torch.equal(again.dequantize(), X)
    assert db.linear(X, X, out_dtype="fp8", out_scale=np.float32(2)).scale.item() == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.quantize(X, "nvpf4"), "Did you mean 'nvfp4'"),
        (lambda: db.quantize(X, "fp8").to("bf16"), "call dequantize"),
        (lambda: db.quantize(X, "bf16"), "use cast"),
        (lambda: db.quantize(X, "e8m0"), "signed floats or integers"),
        (lambda: db.quantize(X.int(), "fp8"), "x must be float16.*int32"),
        (lambda: db.quantize(X, "fp8_row", axis=2), "2-D tensor"),
        (lambda: db.quantize(X, "mxfp8", axis=(0, 1)), "do not span"),
        (lambda: db.quantize(X, "nvfp4", scale_rule="floor"), "'nearest' or 'search'"),
        (lambda: db.quantize(X, "fp8_row", swizzle=True), "Only 8-bit scales"),
        (lambda: db.quantize(X, "fp8", scale=0), "scale must be from"),
        (lambda: db.quantize(X, "fp8", scale=torch.tensor(-1.0)), "positive"),
        (lambda: db.quantize(X, "mxfp8", scale=torch.tensor(-1.0)), "positive"),
        (lambda: db.quantize(X, "fp8_row", scale=torch.ones(3)), r"grid \(4, 1\)"),
        (lambda: db.quantize(X, "uint8", scale=1), "needs a zero_point"),
        (lambda: db.quantize(X, "uint8", zero_point=1), "needs its scale"),
        (lambda: db.quantize(X, "uint8", scale=1, zero_point=256), "from 0 to 255"),
        (lambda: db.quantize(X, "fp8", global_scale=1), "has no global_scale"),
        (lambda: db.Scheme("fp8", 0), "positive or -1"),
        (lambda: db.Scheme("fp8", 32, "bf16"), "float32 or 8-bit floats"),
        (lambda: db.Scheme("fp8", 32, "e8m0", global_scale=True), "take no global scale"),
        (lambda: db.Scheme("fp8", zero_point=True), "integer elements"),
        (lambda: db.Scheme("uint4", 32), "zero_point=True"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


def test_schemes_are_read_as_people_type_them():
    for spelling in (" NVFP4\n", db.Scheme(torch.float4_e2m1fn_x2, [1, 16], "fp8", True)):
        assert db.quantize(X, spelling).scheme.name == "nvfp4"
    assert db.quantize(X, "FP8-row").scheme.name == "fp8_row"
    assert db.quantize(X, torch.float8_e4m3fn).scheme.name == "fp8"
