import pytest
import torch
from exported import Block, converted, in_runtime, mlp
from helpers import sqnr

import dtype_bridge as db
from dtype_bridge.models.onnx import exporter
from dtype_bridge.models.onnx.exporter import FixedScale
from dtype_bridge.tensors.schemes import as_scheme

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # From within torch's exporter.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape", "scheme", "activations", "is_static"),
    [
        (mlp, (3, 192), "fp8_block", "fp8", True),
        (mlp, (3, 192), "uint8", "int8_row", False),
        (lambda: Block().eval(), (2, 8, 8, 8), "int8_row", "uint8", True),
    ],
)
def test_torchs_own_exporter_writes_8_bits(onnx_file, make, shape, scheme, activations, is_static):
    x = torch.randn(shape)
    model = converted(make(), scheme, x if is_static else None, activations=activations)
    torch.onnx.export(model, (x,), onnx_file, verbose=False)
    assert sqnr(model(x), in_runtime(onnx_file, x)[0]) > 100


@pytest.mark.slow
def test_for_other_schemes_torchs_exporter_names_ours(onnx_file):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"integrations\.onnx\.export"):
        torch.onnx.export(
            converted(mlp(), "nvfp4"), (torch.ones(1, 192),), onnx_file, verbose=False
        )


def test_every_kind_of_float32_comes_back_from_its_bits():
    edges = torch.tensor([0.0, 1e-45, -1e-40, 2.0**-126, 1.5 * 2.0**-126, 1.0, -3.4e38])
    x = torch.cat([edges, torch.randn(50) * torch.logspace(-30, 30, 50)])
    assert torch.equal(exporter.float_from_bits(x.view(torch.int32)), x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn])
def test_every_byte_has_torchs_value(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    expected = codes.view(dtype).float()
    is_number = ~expected.isnan()
    assert torch.equal(
        exporter.values_of_bytes(codes, db.info(dtype))[is_number], expected[is_number]
    )


@pytest.mark.parametrize(
    ("element", "fixed", "expected"),
    [
        ("int8", None, [-128, -4, 8, 127]),
        ("int8", FixedScale(3.0), [-384, -3, 9, 381]),
        ("uint8", FixedScale(3.0, 10.0), [-30, -3, 9, 735]),
        ("e4m3", FixedScale(3.0), [-1344, -4.5, 8.25, 1344]),
    ],
)
def test_the_nearest_value_saturates(element, fixed, expected):
    x = torch.tensor([-2000, -4.4, 8.4, 2000])
    assert exporter.current().nearest(x, db.info(element), fixed).tolist() == expected


@pytest.mark.parametrize("scheme", ["int4_group", "mxfp8"])
def test_other_codes_and_scales_are_left_to_our_exporter(scheme):
    with pytest.raises(db.ArgumentError, match="integrations.onnx.export"):
        exporter.current().in_own_nodes(torch.ones(1), as_scheme(scheme), 0, None)


def test_an_exporter_is_chosen_for_a_while():
    plain, own = exporter.current(), exporter.Exporter()
    with exporter.using(own):
        assert exporter.current() is own
    assert exporter.current() is plain and not exporter.is_exporting_to_onnx()
