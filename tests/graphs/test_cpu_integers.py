"""The CPU's integer product and convolution, on every instruction set, against int64."""

from unittest import mock

import pytest
import torch
from helpers import threads
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.ops.conv import CONV
from dtype_bridge.graphs.routes.cpu import integers, weight_only
from dtype_bridge.graphs.runtime.dispatch import dispatch

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("instruction_set")]
FEW = settings(max_examples=1 + settings().max_examples // 3)


def in_integers_alone():
    """Makes the float32 kernels fail."""
    refuse = mock.Mock(side_effect=AssertionError("It multiplied in float32."))
    return mock.patch.object(torch.Tensor, "__matmul__", refuse), mock.patch.object(
        weight_only._NativeProduct, "multiply_into", refuse
    )


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-1, 2, shape)


def random_input(scheme, *shape, axis=-1):
    """Returns a tensor of any codes, under scales that keep every product exact, and its values."""
    if scheme == "uint8":
        codes, zero = (
            torch.randint(256, shape, dtype=torch.uint8),
            torch.tensor(77, dtype=torch.uint8),
        )
        return db.QuantizedTensor(codes, 0.5, scheme, zero_point=zero), (codes.double() - 77) / 2
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    scale = (
        powers_of_two(shape[0], *[1] * (len(shape) - 1))
        if scheme == "int8_row"
        else torch.tensor(2.0)
    )
    return db.QuantizedTensor(codes, scale, scheme, axis=axis), codes.double() * scale


def random_weight(bits, block, rows, depth):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, depth), dtype=torch.int8)
    width = block if block and block > 0 else depth
    scale = powers_of_two(rows, -(-depth // width)) if block else torch.tensor(0.25)
    spread = scale.repeat_interleave(width, 1)[:, :depth] if block else scale
    padded = functional.pad(codes, (0, depth % 2)).view(torch.uint8)
    data = codes if bits == 8 else db.pack(padded & 15, 4)
    scheme = db.Scheme(f"int{bits}", block)
    return db.QuantizedTensor(data, scale, scheme, shape=(rows, depth)), codes.double() * spread


@FEW
@given(st.data())
def test_any_shape_and_any_codes(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    rows, columns = one_of(1, 70, 2, 5, 9, 17, 130, 600), one_of(25, 1, 7, 8, 70)
    depth = one_of(128, 1, 7, 36, 200, 300)
    x, inputs = random_input(one_of("int8_row", "int8", "uint8"), rows, depth)
    w, weights = random_weight(one_of(8, 4), one_of(-1, (), 8, 24, 32, 64, 128), columns, depth)
    bias, dtype = torch.randint(-9, 9, (columns,)).bfloat16(), one_of(torch.float32, torch.bfloat16)
    in_torch, in_float32 = in_integers_alone()
    with threads(one_of(1, 3)), in_torch, in_float32:
        y = db.linear(x, w, bias, out_dtype=dtype)
    assert torch.equal(y, (inputs @ weights.T + bias).to(dtype))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("low", "zero"), [(-128, None), (255, 0), (0, 255)])
def test_the_largest_sums_neither_saturate_nor_overflow(rows, low, zero):
    """A float32 sum would also lose the last product, which is 1."""
    depth = 2**16
    codes = torch.full((rows, depth), low, dtype=torch.int8 if zero is None else torch.uint8)
    zero_point = None if zero is None else torch.tensor(zero, dtype=torch.uint8)
    x = db.QuantizedTensor(codes, 1.0, "int8" if zero is None else "uint8", zero_point=zero_point)
    weights = torch.full((3, depth), -128, dtype=torch.int8)
    weights[1] = 127
    weights[2, : depth // 2], weights[2, depth // 2 :], weights[2, -1] = 127, -127, -126
    y = db.linear(x, db.QuantizedTensor(weights, 1.0, "int8"))
    assert torch.equal(y, ((codes.long() - (zero or 0)) @ weights.long().T).float())


@pytest.mark.parametrize("rows", [2, 20])
def test_what_is_not_finite_stays_in_its_row_and_scales_may_cancel(rows):
    x, w = torch.randn(rows, 64) * 1e-36, db.quantize(torch.randn(8, 64) * 1e37, "int8_row")
    x[0, 3] = torch.inf
    q = db.quantize(x, "int8_row")
    expected = q.dequantize(torch.float64) @ w.dequantize(torch.float64).T
    torch.testing.assert_close(
        db.linear(q, w), expected.float(), equal_nan=True, rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("scheme", ["int8_row", "uint8"])
def test_experts(scheme):
    x, inputs = random_input(scheme, 30, 64)
    w = db.quantize(torch.randn(3, 10, 64), "int4_group", batch_dims=1)
    with mock.patch.object(integers, "by_slices", None), in_integers_alone()[1]:
        y = db.grouped_linear(x, w, torch.tensor([2, 2, 28], dtype=torch.int32))
    weights = w.dequantize(torch.float64)
    expected = torch.cat(
        [inputs[:2] @ weights[0].T, inputs[2:28] @ weights[2].T, torch.zeros(2, 10)]
    )
    torch.testing.assert_close(y, expected.float(), rtol=1e-5, atol=1e-3)


@FEW
@given(st.data())
def test_any_convolution(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    rank, images, channels = one_of(2, 1), one_of(1, 3), one_of(4, 1, 3, 9)
    sizes = [one_of(9, 14, 37) for _ in range(rank)]
    kernel = [one_of(3, 1, 2, 5) for _ in range(rank)]
    options = {
        "stride": [one_of(1, 2, 3, 7) for _ in range(rank)],
        "padding": [one_of(1, 0, 4) for _ in range(rank)],
        "dilation": [one_of(1, 2) for _ in range(rank)],
    }
    if one_of(False, False, True):
        options |= {"stride": 1, "padding": "same"}
    all_but_first = tuple(range(1, rank + 2))
    x_scheme, w_scheme = one_of("int8", "uint8", "int8_row"), one_of("int8_row", "int8")
    x_axis, w_axis = (all_but_first if "row" in scheme else 1 for scheme in (x_scheme, w_scheme))
    x, inputs = random_input(x_scheme, images, channels, *sizes, axis=x_axis)
    w, weights = random_input(w_scheme, one_of(5, 30), channels, *kernel, axis=w_axis)
    bias, activation = torch.randint(-9, 9, w.shape[:1]).float(), one_of(None, "relu")
    with threads(one_of(1, 3)), mock.patch.object(CONV, "compute", None):
        y = db.conv(x, w, bias, **options, activation=activation)
    convolve = functional.conv2d if rank == 2 else functional.conv1d
    expected = convolve(inputs, weights, bias.double(), **options)
    assert torch.equal(y, (expected.relu() if activation else expected).float())


def test_a_convolution_writes_int8_codes_as_quantize_would():
    (x, _), (w, _) = random_input("int8", 2, 4, 9, 9), random_input("int8", 30, 4, 3, 3)
    call = db.graphs.functional.call_of(db.conv, x, w, activation="relu", out_scale=900.0)
    y = dispatch(call._replace(options=call.options._replace(out_scheme=db.Scheme("int8"))))
    expected = (db.conv(x, w, activation="relu") / 900).round().clamp(max=127)
    assert torch.equal(y.data, expected.to(torch.int8)) and y.data.max() == 127


def test_a_convolution_sees_a_write_to_its_weight():
    (x, _), (w, _) = random_input("int8", 1, 4, 5, 5), random_input("int8", 2, 4, 3, 3)
    assert db.conv(x, w).any()
    w.data.numpy()[:] = 0
    assert not db.conv(x, w).any()
