"""The native weight-only product, on every instruction set, against float64."""

from unittest import mock

import pytest
import torch
from cases import assert_float32_product
from helpers import SCHEMES, python_with_peak, threads
from hypothesis import given, settings
from hypothesis import strategies as st

import dtype_bridge as db
from dtype_bridge.graphs.routes.cpu import weight_only as cpu
from dtype_bridge.tensors.schemes import PRESETS


@pytest.fixture(autouse=True, scope="module")
def small_weights_take_tiles():
    with mock.patch.object(cpu, "_SLICE_VALUES", 1 << 12):
        yield


def weight(scheme, *shape, **options):
    values = torch.randn(shape) * torch.rand(*shape[:-1], 1) * (1 + torch.rand(shape[-1]))
    return db.quantize(values, scheme, **options)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@settings(max_examples=1 + settings().max_examples // 15)
@given(st.data())
def test_any_shape_and_dtype(scheme, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    rows, count = one_of(1, 70, 2, 3, 4, 5, 9, 30), one_of(1, 3, 4, 17, 530)
    depth, dtype = (
        one_of(256, 1, 15, 32, 100, 129, 1100),
        one_of(torch.float32, torch.bfloat16, torch.float16),
    )
    swizzle = (
        scheme.block in ((16,), (32,))
        and scheme.scale != db.DataType.FLOAT32
        and one_of(False, True)
    )
    x, w = torch.randn(rows, depth).to(dtype), weight(scheme, count, depth, swizzle=swizzle)
    bias = one_of(None, torch.randn(count).to(dtype))
    with threads(one_of(1, 3)):
        y = db.linear(x, w, bias, route="cpu")
    assert_float32_product(y, x, w, 0 if bias is None else bias.double())


@pytest.mark.parametrize("scheme", PRESETS)
def test_every_preset_is_decoded_in_registers(scheme):
    assert cpu._kernel_for(weight(scheme, 256, 256), 1) is not cpu.by_slices


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    "element", ["e4m3", "e5m2", "e4m3fnuz", "e2m3", "e3m2", "fp4", "int4", "int8"]
)
def test_every_code_has_its_value_and_nan_stays_in_its_row(element):
    bits = db.info(element).bits
    codes = torch.zeros(2**bits, 512, dtype=torch.uint8)
    codes[:, 37] = torch.arange(2**bits)
    w = db.QuantizedTensor(db.pack(codes, bits), 1.0, element)
    expected = db.decode(codes[:, 37], element)
    for rows in 1, 70:
        y = db.linear(torch.ones(rows, 512), w, route="cpu")
        torch.testing.assert_close(y[-1], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8", "fp8_block", "int4_group"])
def test_each_expert_has_its_own_scales(scheme):
    values = torch.randn(3, 130, 256) * torch.tensor([1, 100, 0.01]).view(3, 1, 1)
    x, w = torch.randn(73, 256), db.quantize(values, scheme, batch_dims=1)
    y = db.grouped_linear(x, w, torch.tensor([3, 3, 73]), route="cpu")
    assert_float32_product(y[:3], x[:3], w[0])
    assert_float32_product(y[3:], x[3:], w[2])


@pytest.mark.slow
def test_a_call_takes_a_few_megabytes_whatever_the_weights_size():
    code = """
        import torch, dtype_bridge as db
        data = torch.randint(0, 255, (16384, 2048), dtype=torch.uint8)
        w = db.QuantizedTensor(data, torch.full((16384, 128), 127, dtype=torch.uint8), "mxfp4")
        x = torch.randn(80, 4096)
        db.linear(x, w[:512])
        print(peak_bytes_of(lambda: (db.linear(x[0], w), db.linear(x, w))) >> 20)
    """
    # In MiB. The output is 5, and the decoded weight would be 256.
    assert 4 <= int(python_with_peak(code)) < 24


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize(("of_x", "of_w"), [(1e35, 0.02), (1e-36, 1e36)])
def test_the_result_is_finite_wherever_torchs_product_is(scheme, rows, of_x, of_w):
    x, w = torch.randn(rows, 4096) * of_x, db.quantize(torch.randn(8, 4096) * of_w, scheme)
    assert_float32_product(db.linear(x, w, route="cpu"), x, w)
