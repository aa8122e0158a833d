import itertools

import numpy as np
import pytest
import torch
from helpers import (
    SCHEMES,
    WIDE,
    assert_same_quantized,
    python_with_peak,
    raw,
    threads,
)
from hypothesis import given
from quantized_samples import (
    seeded,
    varied,
)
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
def test_any_shape_comes_back(scheme):
    shapes = [(), (7,), (3, 40), (0, 32), (32, 0), (2, 0, 5), (2, 3, 4, 5, 6)]
    for shape, dtype in zip(shapes, itertools.cycle(WIDE)):
        x = torch.full(shape, 3, dtype=dtype)
        torch.testing.assert_close(db.quantize(x, scheme).dequantize(), x, rtol=0.04, atol=0)
        back = db.quantize(x.to("meta"), scheme).dequantize()
        assert (back.shape, back.dtype, back.is_meta) == (shape, dtype, True)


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
        (lambda: db.quantize(X, "fp8", scale=1e39), "scale must be from"),
        (lambda: db.quantize(X, "fp8", scale=[1]), "scale must be a torch.Tensor"),
        (lambda: db.quantize(X, "fp8", scale=torch.tensor(0.0)), "positive"),
        (lambda: db.quantize(X, "fp8", scale=torch.tensor(torch.inf)), "positive and finite"),
        (lambda: db.quantize(X, "mxfp8", scale=torch.tensor(0.0)), "positive"),
        (lambda: db.quantize(X, db.Scheme("fp4", 16, "e4m3"), scale=1e-9), "positive"),
        (lambda: db.quantize(X, "nvfp4", scale=torch.ones(4, 4)), "needs a global_scale"),
        (lambda: db.quantize(X, "nvfp4", scale=torch.tensor(9).byte()), "needs a global_scale"),
        (lambda: db.quantize(X, "mxfp8", scale=torch.ones(3, 2)), r"not \(3, 2\)"),
        (lambda: db.quantize(X, "mxfp8", scale=torch.ones(4)), r"not \(4,\)"),
        (lambda: db.quantize(X, "mxfp8", scale=torch.ones(4, 2, 1)), r"not \(4, 2, 1\)"),
        (lambda: db.quantize(X, "uint8", scale=1, zero_point=-1), "from 0 to 255"),
        (lambda: db.quantize(X, "fp8", zero_point=0), "has no zero_point"),
        (lambda: db.quantize(X, "fp8", generator=torch.Generator()), "goes with"),
        (lambda: db.quantize(X, "fp8", rounding="even"), "not 'even'"),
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


@pytest.mark.parametrize("shape", [(), (1,), (3, 5), (3, 1, 5), (1, 1, 5), (3, 1, 1)])
def test_given_scales_are_broadcast_to_the_grid(shape):
    scale = 2.0 ** torch.randint(-9, 0, shape)
    expected = (scale.view(3, 1, 5) if shape == (3, 5) else scale).expand(3, 1, 5)
    x = torch.randint(-99, 99, (3, 7, 5)) * expected
    q = db.quantize(x, "int8_row", 1, scale=scale)
    assert torch.equal(q.scale, expected) and torch.equal(q.dequantize(), x)


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize(
    "scale",
    [
        0.25,
        torch.tensor(0.25).half(),
        torch.tensor(125).byte(),
        torch.tensor(0.25).to(torch.float8_e8m0fnu),
        torch.tensor(0.25).to(torch.float8_e4m3fn),
    ],
    ids=range(5),
)
def test_a_scale_is_given_by_value_or_as_its_code(scale, swizzle):
    q = db.quantize(torch.ones(3, 64), "mxfp4", scale=scale, swizzle=swizzle)
    assert q.swizzled == swizzle and raw(q.unswizzle().scale).tolist() == [[125, 125]] * 3
    assert torch.equal(q.dequantize(), torch.ones(3, 64))


def test_the_ends_of_each_range_may_be_given():
    for scale in 2.0**-149, torch.finfo(torch.float32).max:
        assert db.quantize(X, "fp8", scale=scale).scale == scale
    for zero_point in -128, 0, 127:
        assert (
            db.quantize(
                X, db.Scheme("int8", zero_point=True), scale=1, zero_point=zero_point
            ).zero_point
            == zero_point
        )


def test_both_levels_may_be_given_and_a_tensor_of_one_number_is_the_global_scale():
    q = db.quantize(X, "nvfp4", scale=0.5, global_scale=4)
    assert (q.scale.float().unique().tolist(), q.global_scale) == ([0.5], 4)
    assert db.quantize(X, "nvfp4", scale=torch.tensor([0.25]).half()).global_scale == 0.25


def test_an_empty_tensor_has_scales_of_1_and_zero_points_of_0():
    affine, two_levels = (db.quantize(torch.ones(0, 4), scheme) for scheme in ("uint8", "nvfp4"))
    assert (affine.scale, affine.zero_point, two_levels.global_scale) == (1, 0, 1)


@pytest.mark.parametrize("scheme", ["uint8", "nvfp4", "mxfp8"])
def test_each_tensor_of_a_batch_is_quantized_as_if_alone(scheme):
    x = varied(3, 2, 32, 5)
    values = db.quantize(x, scheme, 2, batch_dims=2).dequantize().flatten(0, 1)
    assert torch.equal(
        values,
        torch.stack([db.quantize(entry, scheme, 0).dequantize() for entry in x.flatten(0, 1)]),
    )


@pytest.mark.parametrize(
    ("scheme", "batch_dims", "tiles"),
    [
        ("mxfp8", 0, (512,)),
        ("mxfp8", 1, (2, 512)),
        ("mxfp8", 4, (2, 3, 4, 512)),
        ("nvfp4", 4, (2, 3, 4, 5, 512)),
    ],
)
def test_no_tile_spans_two_tensors_of_a_batch(scheme, batch_dims, tiles):
    assert (
        db.quantize(
            torch.ones(2, 3, 4, 5, 32), scheme, swizzle="rows", batch_dims=batch_dims
        ).scale.shape
        == tiles
    )


def test_the_memory_format_is_noted_if_the_codes_may_not_show_it():
    def formats(x, axis):
        links = db.quantize(x, "mxfp8", axis)._links
        return links and links.source_formats

    plain, last = torch.contiguous_format, torch.channels_last
    assert formats(torch.ones(3, 4, 5), 0) == (plain, plain)
    assert formats(torch.ones(2, 3, 4, 5).to(memory_format=last), -1) == (last, plain)
    assert formats(torch.ones(3, 4, 5), -1) is None and formats(torch.ones(4, 5), 0) is None


def test_lazy_negation_gradients_and_unhashable_arguments_are_taken():
    assert db.quantize(torch.tensor([1 + 2j]).conj().imag, "mxfp8").dequantize() == -2
    x = torch.randn(3, 4, 5, requires_grad=True)
    for axis in [0, 2], -1:
        q = db.quantize(x, "int8_row", axis)
        assert not q.scale.requires_grad
        assert torch.equal(torch.autograd.grad(q.dequantize(), x, x.detach())[0], x)
    db.quantize(X, "fp8", batch_dims=1)
    with pytest.raises(db.ArgumentError, match="not True"):
        db.quantize(X, "fp8", batch_dims=True)
