import pytest
import torch
from helpers import (
    SCHEMES,
    python,
    raw,
    sqnr,
)
from hypothesis import given
from strategies import quantize_calls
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


@pytest.mark.slow
@given(quantize_calls())
def test_finite_stays_finite_and_zero_stays_zero(call):
    x, scheme, options = call
    x = x.nan_to_num()
    back = db.quantize(x, scheme, **options).dequantize()
    assert back.isfinite().all()
    assert (back[x == 0] == 0).all()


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


@pytest.mark.slow
def test_inputs_stay_resizable_and_flushing_subnormals_changes_nothing():
    code = """
        import torch, dtype_bridge as db
        x = torch.linspace(0, 1, 1 << 18).view(-1, 64)
        cases = [(x * 0, "mxfp8"), (x * 1e-37, "fp8"), (x * 1e-37, "fp8_row"), (x * 1e-37, "nvfp4")]
        results = lambda: [db.quantize(*case).dequantize().view(torch.int32) for case in cases]
        expected = results()
        torch.set_flush_denormal(True)
        print(all(map(torch.equal, results(), expected)), torch.tensor(1e-37) * 1e-3 == 0)
        db.cast(x, "fp4"), db.quantize(x, "fp8")
        x.untyped_storage().resize_(0)
    """
    assert python(code) == "True tensor(True)"


@pytest.mark.parametrize("swizzle", [False, True, "rows"])
@pytest.mark.parametrize("source", ["plain", "quantized", "hessian"])
def test_each_way_to_quantize_swizzles_on_request(source, swizzle):
    x = torch.tensor([6.0, 1, -2, 0.5]).repeat(3, 20, 8)
    options = {"hessian": torch.eye(32)} if source == "hessian" else {}
    q = db.quantize(
        db.quantize(x, "mxfp8") if source == "quantized" else x, "mxfp4", swizzle=swizzle, **options
    )
    assert q.scale.shape == {False: (3, 20, 1), True: (3, 512), "rows": (512,)}[swizzle]
    assert q.axis == 2 and torch.equal(q.dequantize(), x)
