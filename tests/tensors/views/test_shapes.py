import pytest
import torch
from torch.utils._pytree import tree_map

import dtype_bridge as db
from dtype_bridge import testing

CUTS = {
    "tree_map": lambda q: tree_map(lambda t: t[:64] if t.dim() else t, q),
    "tree_map of a view": lambda q: tree_map(lambda t: t, q[:64]),
    "torchao": lambda q: db.from_torchao(db.to_torchao(q[:64])),
}


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", "int8", "mxfp8", "fp8_row"])
@pytest.mark.parametrize("cut", CUTS)
def test_a_view_that_another_library_made_leaves_the_rest_alone(scheme, cut):
    x = torch.randn(128, 64)
    q = db.quantize(x, scheme)
    rest = q.dequantize()[64:]
    CUTS[cut](q).copy_(x[:64] * 0.5)
    assert torch.equal(q.dequantize()[64:], rest)
    assert (q.dequantize()[:64] - x[:64] * 0.5).norm() < 0.12 * (x[:64] * 0.5).norm()


def test_a_whole_tensor_from_torchao_gets_a_new_scale():
    q = db.from_torchao(db.to_torchao(db.quantize(torch.randn(128, 64), "nvfp4")))
    x = torch.randn(128, 64) * 100
    testing.assert_quantized(q.copy_(x), x)


Q = db.quantize(torch.ones(8, 64), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q.reshape(32, 16), "split its blocks"),
        (lambda: Q.reshape(7, -1), "cannot be reshaped"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()
