import copy

import torch
from networks import mlp
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models


def test_a_plain_dtype_casts_the_layers_and_leaves_the_norms():
    model, x = mlp(), torch.randn(4, 64)
    expected = copy.deepcopy(model)
    expected[0].bfloat16().float(), expected[3].bfloat16().float()
    models.convert(model, "bf16")
    dtypes = [p.dtype for p in model.parameters() if p.numel()]
    assert dtypes == [torch.bfloat16] * 2 + [torch.float32] * 2 + [torch.bfloat16] * 2
    assert_close(model(x), expected(x))
    assert_close(models.restore(model).state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_converting_again_changes_the_scheme_and_restore_undoes_it():
    model = mlp()
    model[3].requires_grad_(False)
    keys, w = list(model.state_dict()), model[0].weight.detach()
    models.restore(models.convert(models.convert(model, "int8_row"), "mxfp4"))
    assert [type(m) for m in model] == [type(m) for m in mlp()]
    assert list(model.state_dict()) == keys
    assert (model[0].weight.requires_grad, model[3].weight.requires_grad) == (True, False)
    expected = db.quantize(db.quantize(w, "int8_row").dequantize(), "mxfp4").dequantize()
    assert torch.equal(model[0].weight, expected)
