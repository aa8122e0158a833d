import pytest
import torch
from helpers import SCHEMES, assert_same_quantized
from quantized_samples import can_swizzle, varied

import dtype_bridge as db


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_stack_keeps_each_scale_as_batch_dims_does(scheme, swizzle):
    x = varied(3, 40, 64) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    swizzle = swizzle and can_swizzle(scheme)
    alone = [db.quantize(entry, scheme, swizzle=swizzle) for entry in x]
    stacked = db.stack(alone)
    assert_same_quantized(stacked, db.quantize(x, scheme, swizzle=swizzle, batch_dims=1))
    for entry, expected in zip(stacked, alone, strict=True):
        assert_same_quantized(entry, expected)
    assert torch.equal(stacked.mT.dequantize(), torch.stack([q.dequantize().mT for q in alone]))


def test_q_k_and_v_fuse_under_one_global_scale():
    weights, x = [torch.randn(rows, 64) * rows for rows in (64, 16, 16)], torch.randn(5, 64)
    with pytest.raises(db.ArgumentError, match="same global_scale="):
        db.cat([db.quantize(w, "nvfp4") for w in weights])
    shared = max(w.abs().max() for w in weights) / (6 * 448)
    parts = [db.quantize(w, "nvfp4", global_scale=shared) for w in weights]
    assert_same_quantized(db.cat(parts), db.quantize(torch.cat(weights), "nvfp4"))
    separate = torch.cat([db.linear(x, part) for part in parts], 1)
    torch.testing.assert_close(db.linear(x, db.cat(parts)), separate)


Q = db.quantize(torch.ones(8, 64), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.cat([]), "one or more"),
        (lambda: db.cat([Q, torch.ones(8, 64)]), "QuantizedTensors"),
        (lambda: db.cat([Q, db.quantize(Q, "mxfp8")]), "one scheme"),
        (lambda: db.cat([Q[:, :16], Q], 1), "multiple of 32"),
        (lambda: db.cat([Q, Q[:4]], 1), "differ outside"),
        (lambda: db.stack([Q, Q[:4]]), "one shape"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()
