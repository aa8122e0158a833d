import pytest
import torch
from networks import Function
from torch import nn

import dtype_bridge as db
from dtype_bridge import models


def test_bad_batches_are_named_and_change_nothing():
    model = Function(lambda self, x: self.used(x), used=nn.Linear(16, 4), idle=nn.Linear(16, 4))
    for batches, message in (
        ([], "at least one batch"),
        ([torch.ones(2, 16) / 0], "used: hessian holds NaN"),
    ):
        with pytest.raises(db.ArgumentError, match=message):
            models.convert(model, "nvfp4", batches=batches)
    assert type(model.used) is nn.Linear
    with pytest.raises(db.ArgumentError, match="reached any of the layers to convert: idle"):
        models.convert(model, "nvfp4", batches=[torch.ones(2, 16)], skip="used")
    with pytest.warns(UserWarning, match="stay unquantized: idle"):
        models.convert(model, "nvfp4", batches=[torch.ones(2, 16)])
    assert type(model.idle) is nn.Linear and type(model.used) is not nn.Linear
