import pytest
import safetensors.torch
import torch
from converted_models import X
from networks import mlp
from torch import nn

import dtype_bridge as db
from dtype_bridge import models


@pytest.mark.parametrize(("scheme", "inputs"), [("nvfp4", "nvfp4"), ("int8_row", "uint8")])
def test_the_static_scales_that_data_gave_load_with_the_plan_that_lacks_them(scheme, inputs):
    model, x = mlp(), torch.randn(64, 64)
    plan = models.plan(model, scheme, activations=inputs)
    models.convert(model, plan, batches=[x])
    fresh = models.convert(mlp(), plan)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(3 * x), model(3 * x))


def test_a_state_dict_of_another_scheme_is_refused():
    state = models.convert(mlp(), "int8_row").state_dict()
    with pytest.raises(
        RuntimeError, match="data_float8_e4m3fn .* state dict has stored_weight_data_int8"
    ):
        models.convert(mlp(), "fp8_row").load_state_dict(state, strict=False)


def test_a_state_dict_of_another_scheme_is_refused_where_its_tensors_would_fit():
    def static(inputs):
        model = nn.Linear(64, 8)
        return models.convert(
            model, models.calibrate(model, models.plan(model, "fp8", activations=inputs), [X])
        )

    blocks = [models.convert(nn.Linear(160, 8), db.Scheme("int8", n)) for n in (80, 128)]
    for source, target in (map(static, ("fp8", "int8")), blocks):
        state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
        with pytest.raises(RuntimeError, match="Convert the model with the plan"):
            target.load_state_dict(state)
