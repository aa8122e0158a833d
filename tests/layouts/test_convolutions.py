"""Our own layout for convolutions, which compressed-tensors cannot hold."""

import copy

import pytest
import torch
from networks import resnet
from torch.testing import assert_close

from dtype_bridge import checkpoints, models


def test_convolutions_are_written_quantized_and_functional_operators_are_not(tmp_path):
    model, x = resnet(), torch.randn(4, 3, 12, 12)
    plan = models.calibrate(model, models.plan(model, "int8_row", activations="int8"), [x])
    expected = models.convert(copy.deepcopy(model), plan.without(*plan.operators))(x)
    with pytest.warns(UserWarning, match="operators"):
        checkpoints.save(models.convert(model, plan), tmp_path)
    assert_close(checkpoints.load(resnet(), tmp_path)(x), expected)
