import numpy as np
import pytest
import torch
from helpers import SCHEMES, WIDE, assert_same_quantized, python_with_peak, raw, threads
from hypothesis import given
from quantized_samples import seeded
from strategies import quantize_calls, repeatably

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS

every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


X = torch.ones(4, 64)


def block(*values):
    return torch.tensor([*values] + [0.0] * (32 - len(values)))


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


@every_scheme
def test_another_axis_is_the_transpose(scheme):
    x = torch.randn(3, 70, 40)
    q = db.quantize(x.mT.contiguous(), scheme, axis=1)
    assert_same_quantized(q, db.quantize(x, scheme).mT)
    assert torch.equal(q.dequantize(), db.quantize(x, scheme).dequantize().mT)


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


def test_a_scale_may_be_a_numpy_number():
    q = db.quantize(X, "uint8", scale=np.float32(0.5), zero_point=np.uint8(3))
    assert q.data.unique().item() == 5
    again = db.QuantizedTensor(q.data, np.float32(0.5), "uint8", zero_point=np.int64(3))
    assert torch.equal(again.dequantize(), X)
    assert db.linear(X, X, out_dtype="fp8", out_scale=np.float32(2)).scale.item() == 2


@pytest.mark.slow
def test_peak_memory_is_the_output():
    code = """
        import torch, dtype_bridge as db
        x = torch.empty(2**14, 2**12, dtype=torch.bfloat16).fill_(1)
        db.quantize(x[:2], "nvfp4")
        print(peak_bytes_of(lambda: db.quantize(x, "nvfp4")) / (x.numel() * 9 / 16))
    """
    assert 0.85 < float(python_with_peak(code)) < 1.15


@pytest.mark.parametrize("scheme", PRESETS)
def test_quantizing_has_no_bias_even_at_a_blocks_largest_value(scheme):
    row, count = torch.randn(128), 4096
    decoded = db.quantize(row.repeat(count, 1), scheme, **seeded()).dequantize().double()
    step = decoded.amax(0) - decoded.amin(0)
    # A value is off by at most half a step, root mean square.
    assert ((decoded.mean(0) - row).abs() <= 5 * step / 2 / count**0.5 + 2e-4).all()
    assert (step > 0).double().mean() > 0.9


def test_a_generator_repeats_the_result_whatever_the_threads_and_strides():
    x = torch.randn(512, 512)
    with threads(1):
        first = db.quantize(x, "fp8", **seeded())
    with threads(3):
        assert_same_quantized(db.quantize(x.mT.contiguous().mT, "fp8", **seeded()), first)
    options = seeded()
    db.quantize(x, "fp8", **options)
    assert not torch.equal(raw(db.quantize(x, "fp8", **options).data), raw(first.data))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.quantize(X.int(), "fp8"), "x must be float16.*int32"),
        (lambda: db.quantize(X, "fp8", scale=0), "scale must be from"),
        (lambda: db.quantize(X, "fp8", scale=torch.tensor(-1.0)), "positive"),
        (lambda: db.quantize(X, "mxfp8", scale=torch.tensor(-1.0)), "positive"),
        (lambda: db.quantize(X, "fp8_row", scale=torch.ones(3)), r"grid \(4, 1\)"),
        (lambda: db.quantize(X, "uint8", scale=1), "needs a zero_point"),
        (lambda: db.quantize(X, "uint8", zero_point=1), "needs its scale"),
        (lambda: db.quantize(X, "uint8", scale=1, zero_point=256), "from 0 to 255"),
        (lambda: db.quantize(X, "fp8", global_scale=1), "has no global_scale"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()
