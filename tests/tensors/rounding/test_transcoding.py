import pytest
import torch
from helpers import SCHEMES

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *[(scheme, scheme) for scheme in SCHEMES],
        ("mxfp4", "nvfp4"), ("mxfp4", "mxfp6"), ("mxfp4", "mxfp8"), ("mxfp6", "mxfp8"),
        ("mxfp4", "fp8_row"), ("mxfp4", "fp8_block"), ("fp8", "fp8_row"), ("fp8", "fp8_block"),
        ("fp8_block", "fp8_group"), ("fp8_row", "fp8_group"), ("int8", "int8_row"),
        ("int8", "uint8"), ("int4_group", db.Scheme("int8", 64)),
        (db.Scheme("fp4", (16, 16), "e4m3", True), "nvfp4"),
        (db.Scheme("e4m3", (128, 128), "e8m0"), "mxfp8"),
    ],
    ids=str,
)  # fmt: skip
def test_a_scheme_that_can_hold_the_values_gets_them_exactly(source, target):
    q = db.quantize(torch.randn(130, 256) * 2 ** torch.randn(130, 1) * 0.013, source)
    converted = db.quantize(q, target)
    assert converted.scheme == PRESETS.get(target, target)
    assert torch.equal(converted.dequantize(), q.dequantize())


def test_any_other_scheme_gets_them_rounded_once():
    q = db.quantize(torch.randn(3, 8, 256, dtype=torch.bfloat16), "fp8", batch_dims=1)
    converted = db.quantize(q, "nvfp4", swizzle=True)
    expected = db.quantize(q.dequantize(torch.float32), "nvfp4", batch_dims=1)
    assert converted.dtype == torch.bfloat16 and converted.swizzled
    assert torch.equal(converted.dequantize(torch.float32), expected.dequantize())
