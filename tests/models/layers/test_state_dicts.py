"""A layer loads all of its part of a state dict, or says why that is of another plan."""

import copy
import re

import pytest
import safetensors.torch
import torch
import transformers as tf
from converted_models import (
    X,
)
from networks import mlp
from sharded_models import cut_here, second_of_three_ranks
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.models.layers import state_dicts
from dtype_bridge.models.layers.storage import stored_weights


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


def model_in(scheme, make=nn.Linear, **options):
    return models.convert(nn.Sequential(make(64, 64)), scheme, **options)


def test_a_summary_is_sorted_and_has_shapes():
    assert state_dicts.summary({"b": torch.ones(2, 3), "a": torch.tensor(1)}) == "a [], b [2, 3]"


@pytest.mark.parametrize(("source", "target"), [(None, "nvfp4"), ("nvfp4", None)])
def test_scales_are_swizzled_or_unswizzled_as_the_layer_needs(source, target):
    saved, model = model_in("nvfp4", activations=source), model_in("nvfp4", activations=target)
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model[0].weight, saved[0].weight)


@pytest.mark.parametrize("rows", [32, 96])
@pytest.mark.parametrize("activations", [None, "mxfp4"])
def test_a_weight_of_another_shape_is_refused_in_either_layout(rows, activations):
    saved = models.convert(nn.Sequential(nn.Linear(64, rows)), "mxfp4", activations=activations)
    refusal = state_dicts.fit_to_layer(model_in("mxfp4")[0], saved.state_dict(), "0.")
    assert re.match(
        rf"0.weight holds \S+ \[64, 32\].* has \S+ \[{rows}, 32\].* Convert the model", refusal
    )


def test_a_cast_layer_loads_an_ordinary_models_state_and_a_quantized_one_does_not():
    state, cast = nn.Sequential(nn.Linear(64, 64)).state_dict(), model_in("bf16")
    cast.load_state_dict(state)
    assert torch.equal(cast[0].weight, state["0.weight"].bfloat16())
    with pytest.raises(RuntimeError, match="0.weight is quantized, and the state dict has it unq"):
        model_in("int8_row").load_state_dict(state)


def test_a_state_with_none_of_a_weights_tensors_only_lacks_them():
    result = model_in("int8_row").load_state_dict({"0.bias": torch.ones(64)}, strict=False)
    assert result.missing_keys == [
        "0.stored_weight_data_int8",
        "0.stored_weight_scale_float32_per_row",
    ]


INPUT_SCALE = "stored_weight_input_scale_for_int8_float32_per_tensor"


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_input_scales_that_the_layer_lacks_are_copied_and_never_put_on_meta(device):
    state = model_in("int8_row", activations="int8", batches=[X]).state_dict()
    layer = model_in("int8_row", activations="int8").to(device)[0]
    assert state_dicts.fit_to_layer(layer, state, "0.") is None
    own, given = getattr(layer, INPUT_SCALE), state[f"0.{INPUT_SCALE}"]
    assert own == given and own.data_ptr() != given.data_ptr()
    assert stored_weights(layer)["weight"].input_names == {"scale": INPUT_SCALE}


@pytest.mark.parametrize(("inputs", "shape"), [("int8", (1,)), ("int8_row", ()), (None, ())])
def test_an_input_scale_that_the_layer_cannot_use_is_refused(inputs, shape):
    model = model_in("int8_row", activations=inputs)
    state = model.state_dict() | {f"0.{INPUT_SCALE}": torch.ones(shape, dtype=torch.int32)}
    assert "Convert the model with the plan" in state_dicts.fit_to_layer(model[0], state, "0.")
    assert not [*model.buffers()]


@pytest.mark.parametrize("make", [nn.Linear, tf.pytorch_utils.Conv1D])
def test_a_checkpoints_tensors_are_taken_only_by_the_layer_that_has_the_same_weight(make, tmp_path):
    model = model_in("int8_row", make, activations="int8", batches=[X])
    checkpoints.save(model, tmp_path / "out")
    state = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    model.load_state_dict(state | {"0.bias": torch.ones(64)})
    assert model[0].bias.eq(1).all()
    without_codes = {key: tensor for key, tensor in state.items() if key != "0.weight"}
    for other, given in [
        (model_in("int8_row", make), state),
        (model_in("bf16", make), state),
        (copy.deepcopy(model).to("meta"), state),
        (model_in("int8_row", lambda *sizes: nn.Conv1d(*sizes, 1)), state),
        (model, without_codes),
    ]:
        with pytest.raises(
            RuntimeError, match="0.weight is not the weight that this checkpoint has"
        ):
            other.load_state_dict(given)


def test_a_sharded_layer_cannot_compare_a_checkpoints_weight_with_its_own():
    with second_of_three_ranks() as mesh:
        layer = cut_here(models.convert(nn.Linear(8, 6), "int8_row"), mesh, ColwiseParallel())
        assert "checkpoints.load" in state_dicts.fit_to_layer(layer, {"weight_scale": X}, "")


@pytest.mark.parametrize("converted", [["weight"], ["weight", "other"]])
@pytest.mark.parametrize("other", ["weight_hh", "weight_scale", "weight_data", "weight_input"])
def test_a_parameter_whose_name_extends_a_weights_is_not_taken_for_part_of_it(other, converted):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(8, 64))
            self.register_parameter(other, nn.Parameter(torch.randn(8, 64)))

        def forward(self, x):
            return x @ self.weight.T + x @ getattr(self, other).T

    models.register_layer(Cell, [other if name == "other" else name for name in converted])
    source, target = models.convert(Cell(), "int8_row"), models.convert(Cell(), "int8_row")
    assert not torch.equal(target(X), source(X))
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(X), source(X))
