import numpy as np
import pytest
import torch

import dtype_bridge as db
from dtype_bridge.models.onnx import exporter, rounding
from dtype_bridge.tensors.schemes import as_scheme


class WithEveryType(exporter.Exporter):
    """Rounds as QuantizeLinear does, by ml_dtypes."""

    def nearest(self, x, element, fixed=None):
        if element.kind == "int" or fixed is not None:
            return super().nearest(x, element, fixed)
        codes = x.clamp(element.min, element.max).numpy().astype(db.library_type(element, "numpy"))
        return torch.from_numpy(codes.astype(np.float32))

    def in_own_nodes(self, *arguments):
        return None


@pytest.mark.parametrize(
    "scheme",
    [
        "fp8",
        "int8",
        "uint8",
        "int8_row",
        "fp8_group",
        "mxfp8",
        "mxfp4",
        "nvfp4",
        db.Scheme("fp4", 16, "e4m3"),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["normal", "positive", "negative", "zeros"])
def test_an_input_is_rounded_as_quantize_rounds_it(scheme, kind):
    x = torch.randn(3, 150, 5) * torch.logspace(-2, 2, 5)
    x = {"normal": x, "positive": x.abs() + 9, "negative": -x.abs() - 9, "zeros": x * 0}[kind]
    with exporter.using(WithEveryType()):
        found = rounding.rounded(x, as_scheme(scheme), 1, None)
    torch.testing.assert_close(found, db.quantize(x, scheme, 1).dequantize(), rtol=1e-6, atol=0)


def test_a_ratio_that_is_a_power_of_two_is_its_own_scale():
    ratios = torch.tensor([0.25, 0.2500001, 0.49, 0.0])
    assert rounding._ceil_power_of_two(ratios).tolist() == [0.25, 0.5, 0.5, 2.0**-127]


def test_only_plain_row_scales_can_follow_the_product():
    schemes = "int8_row", "int8", "fp8_group", db.Scheme("int8", -1, zero_point=True)
    assert [rounding.has_scaled_rows(as_scheme(each)) for each in schemes] == [
        True,
        False,
        False,
        False,
    ]
    codes, scales = rounding.scaled_rows(
        torch.tensor([[254.0, -9.2], [0, 0]]), as_scheme("int8_row")
    )
    assert (codes.tolist(), scales.tolist()) == ([[127, -5], [0, 0]], [[2], [1]])


@pytest.mark.parametrize("scheme", ["fp8_block", db.Scheme("int8", -1, zero_point=True)], ids=str)
def test_tiles_and_zero_points_of_blocks_are_refused(scheme):
    with pytest.raises(db.ArgumentError, match="Use fp8_row or int8_row"):
        rounding.rounded(torch.ones(2, 2), as_scheme(scheme), 1, None)
