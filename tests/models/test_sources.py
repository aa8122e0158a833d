import pytest
import torch
from networks import mlp

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models import sources


def test_a_bias_that_overflows_changes_nothing():
    model = mlp()
    model[3].bias.data[0] = 1e6
    with pytest.raises(db.ArgumentError, match="3: Its bias values span"):
        models.convert(model, "fp16")
    assert all(p.dtype == torch.float32 for p in model.parameters())


def test_calibration_rounds_each_weight_once_and_copies_a_reused_buffer(monkeypatch):
    def batches():
        buffer = torch.empty(8, 64)
        yield from (buffer.fill_(size) for size in (100, 1, 1))

    model, calls, rounded = mlp(), [], sources.rounded
    monkeypatch.setattr(sources, "rounded", lambda *a: calls.append(1) or rounded(*a))
    plan = models.calibrate(model, models.plan(model, "int8", activations="int8"), batches())
    assert (plan.layers["0"].input_range, len(calls)) == ((1, 100), 2)
