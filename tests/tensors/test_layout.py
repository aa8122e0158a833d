import pytest
import torch
from helpers import assert_same_quantized, raw

import dtype_bridge as db


def test_a_batch_of_single_rows_shares_its_tiles():
    x = torch.randn(256, 1, 4096)
    q = db.quantize(x, "nvfp4", swizzle=True)
    assert q.nbytes == 256 * (2048 + 256) + 4
    assert torch.equal(raw(q.scale), raw(db.quantize(x[:, 0], "nvfp4", swizzle=True).scale))
    assert_same_quantized(db.quantize(x, "nvfp4").swizzle(), q)
    assert db.quantize(torch.ones(3, 40, 64), "nvfp4", swizzle="rows").scale.shape == (128 * 4,)


X = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.quantize(torch.ones(4, 4), "fp8").swizzle(), "8-bit scales"),
        (lambda: db.quantize(torch.ones(4, 4), "nvfp4", batch_dims=2), "from 0 to 1"),
        (lambda: db.quantize(X, "fp8_row", axis=2), "2-D tensor"),
        (lambda: db.quantize(X, "mxfp8", axis=(0, 1)), "do not span"),
        (lambda: db.quantize(X, "fp8_row", swizzle=True), "Only 8-bit scales"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()
