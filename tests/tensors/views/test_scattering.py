import torch
from quantized_samples import varied

import dtype_bridge as db


def test_assignment_writes_through_a_view_and_at_indices():
    q, new = db.quantize(varied(8, 64), "mxfp4"), db.quantize(varied(2, 64), "mxfp4")
    expected = q.dequantize()
    q[3:5], expected[3:5] = new, new.dequantize()
    q[[7, 0]], expected[[7, 0]] = new, new.dequantize()
    assert torch.equal(q.dequantize(), expected)
