"""What follows a product: its activation, residual, amax and output type."""

import pytest
import torch

import dtype_bridge as db


@pytest.mark.parametrize("operator", [db.linear, db.gated_linear, db.matmul, db.conv])
@pytest.mark.parametrize(
    ("weight", "dtype"),
    [
        (torch.Tensor.half, torch.float16),
        (lambda w: db.quantize(w, "fp8_row"), torch.float32),
        (lambda w: db.cast(w, "fp8"), torch.bfloat16),
    ],
)
def test_a_plain_fp8_input_does_not_clip_the_result_to_fp8(operator, weight, dtype):
    shape = (8, 8, 1) if operator is db.conv else (8, 8)
    x, w = db.cast(torch.full(shape, 64.0), "fp8"), weight(torch.ones(shape))
    if operator is db.gated_linear:
        y = operator(x, w, weight(torch.full(shape, 1 / 512)), "relu")
    else:
        y = operator(x, w)
    assert y.dtype == dtype and y.flatten().tolist() == pytest.approx([512] * 64)
