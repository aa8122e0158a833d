"""Pickles and state dicts from when a layer held its weight in a child module."""

import copy
import json

import pytest
import torch
import transformers as tf
from converted_models import (
    X,
)
from helpers import ROOT, python, sqnr
from torch import nn
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge.models.layers import kv_cache, migrations
from dtype_bridge.tensors.schemes import PRESETS, to_fields

SAMPLES = ROOT / "tests/samples"


def network():
    convolutions = nn.Conv2d(4, 32, 2), nn.ConvTranspose2d(32, 4, 2, groups=2)
    linears = [nn.Linear(16, 32), *[nn.Linear(32, 32) for _ in range(3)], nn.Linear(32, 4)]
    model = nn.Sequential(*convolutions, nn.Flatten(), *linears)
    model[5].weight = model[4].weight
    return model.eval()


@pytest.fixture
def stored():
    """It has a tie, a rotation, zero points, swizzled and static scales, and a plain dtype."""
    return torch.load(SAMPLES / "model-v3.pt", weights_only=False)


@pytest.fixture
def plan(stored, tmp_path):
    (tmp_path / "plan.json").write_text(stored["plan"])
    return models.Plan.load(tmp_path / "plan.json")


def test_version_3_of_a_pickled_model(stored, plan):
    model = stored["model"]
    torch.testing.assert_close(model(stored["x"]), stored["y"])
    assert list(model.state_dict()) == list(models.convert(network(), plan).state_dict())
    assert sum(t.nbytes for t in (*model.parameters(), *model.buffers())) == plan.nbytes
    models.restore(model)
    assert model[5].weight is model[4].weight
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
def test_a_new_process_finds_the_modules_that_a_pickle_names():
    python(f"import torch; torch.load('{SAMPLES}/model-v3.pt', weights_only=False)")


@pytest.mark.parametrize("assign", [False, True])
def test_version_4_of_a_state_dict(stored, plan, assign):
    with torch.device("meta" if assign else "cpu"):
        model = network()
    models.convert(model, plan).load_state_dict(stored["state"], assign=assign)
    torch.testing.assert_close(model(stored["x"]), stored["y"])


@pytest.mark.parametrize("options", [{}, {"activations": "nvfp4"}])
@pytest.mark.parametrize("scheme", ["nvfp4", "int4_group"])
def test_version_4_of_a_state_dict_of_another_plan_is_refused(stored, scheme, options):
    with pytest.raises(RuntimeError, match="Convert the model with the plan"):
        models.convert(network(), scheme, **options).load_state_dict(stored["state"], strict=False)


def test_version_5_of_a_state_dict_and_version_4_of_a_pickled_model(plan):
    stored = torch.load(SAMPLES / "model-v4.pt", weights_only=False)
    fresh = models.convert(network(), plan)
    fresh.load_state_dict(stored["state"])
    for model in stored["model"], fresh:
        torch.testing.assert_close(model(stored["x"]), stored["y"])
    stored["state"]._metadata["3"]["dtype_bridge_version"] += 1
    with pytest.raises(RuntimeError, match="3 was stored by a later dtype_bridge"):
        fresh.load_state_dict(stored["state"])


def test_a_pickled_model_in_quantization_aware_training_keeps_its_static_scales():
    stored = torch.load(SAMPLES / "aware-v1.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])


def test_a_folded_model_that_version_2_pickled_is_unfolded():
    stored = torch.load(ROOT / "tests/samples/folded-v2.pt", weights_only=False)
    model, x = stored["model"], stored["x"]
    assert sqnr(stored["y"], model(x)) > 35 and sqnr(stored["first"], model[0](x)) > 35


def test_version_1_of_a_pickled_model_had_one_plan_for_a_layer():
    stored = torch.load(SAMPLES / "state-v1.pt")
    model = torch.load(SAMPLES / "model-v1.pt", weights_only=False)
    assert_close(model(stored["x"]), stored["y"], rtol=0.02, atol=0.02)
    assert type(model[1]) is nn.BatchNorm2d and "_step" not in vars(model[1])


def test_layers_that_shared_a_child_stay_tied_through_a_move(stored):
    model = stored["model"].to("meta")
    assert [a is b for a, b in zip(model[4].parameters(), model[5].parameters(), strict=True)][1]


def test_a_child_that_held_a_caches_scales_is_unpickled_as_todays():
    child = migrations.OldChild()
    child.register_buffer("k_scale", torch.ones(1))
    assert type(copy.copy(child)) is migrations.OldChild
    child.register_buffer("v_scale", torch.ones(1))
    assert type(copy.copy(child)) is kv_cache.CacheScales
    child.register_buffer("scale", torch.ones(1))
    assert type(copy.copy(child)) is migrations.OldChild


def test_an_old_save_guard_brings_the_count_of_parameters_to_a_model_that_has_one():
    counted, plain = type("Counted", (nn.Module,), {"num_parameters": None})(), nn.Module()
    for model in counted, plain:
        assert migrations.old_save_guard(model).model is model
    assert counted.num_parameters.model is counted and not hasattr(plain, "num_parameters")


CODES = torch.tensor([[127, -3, 5, 0, 9], [1, 2, -127, 4, 5], [7, 127, 0, 0, 1]], dtype=torch.int8)


def old_state(scheme=None, transposed=False):
    """Returns version 4 of the state of a matrix in int8_row whose scales are 2."""
    codes, scales = CODES.view(torch.uint8), torch.full((3, 1), 2.0)
    state = {
        "stored_weight.data_int8": codes.T.contiguous() if transposed else codes,
        "stored_weight.scale_float32": scales.T if transposed else scales,
        "bias": torch.zeros(3),
    }
    if scheme is not None:
        state["stored_weight.scheme"] = torch.tensor(list(json.dumps(scheme).encode()))
    return state


@pytest.mark.parametrize("transposed", [False, True])
def test_a_folded_gain_is_divided_out_of_each_output_channel(transposed):
    layer = models.convert(
        tf.pytorch_utils.Conv1D(3, 5) if transposed else nn.Linear(5, 3), "int8_row"
    )
    layer.load_state_dict(
        old_state(transposed=transposed) | {"stored_norm.gain": torch.tensor([-4, 0, 0.5])}
    )
    weight = layer.weight.T if transposed else layer.weight
    assert torch.equal(weight, CODES * torch.tensor([[-0.5], [0], [4]]))


def test_a_state_that_names_its_scheme_loads_only_into_that_scheme_and_rotation():
    fields = to_fields(PRESETS["int8_row"])
    layer = models.convert(nn.Linear(5, 3), "int8_row")
    layer.load_state_dict(old_state(fields))
    assert torch.equal(layer.weight, 2.0 * CODES)
    for other in fields | {"rotate": 4}, to_fields(PRESETS["int8"]), to_fields(PRESETS["uint8"]):
        with pytest.raises(
            RuntimeError, match="weight is in int8_row, but the state dict has data_int8"
        ):
            layer.load_state_dict(old_state(other))


@pytest.mark.parametrize(
    ("scheme", "changes"),
    [
        ("fp8_row", {}),
        ("bf16", {}),
        ("int8_row", {"stored_weight.data_int8": CODES[0]}),
        ("int8_row", {"stored_weight.data_int8": CODES[:2]}),
        ("int8_row", {"stored_input.scale": torch.tensor(1)}),
    ],
)
def test_a_state_that_names_no_scheme_is_refused_if_its_tensors_do_not_fit(scheme, changes):
    with pytest.raises(RuntimeError, match="Convert the model with the plan"):
        models.convert(nn.Linear(5, 3), scheme).load_state_dict(old_state() | changes)


def test_a_cast_layer_takes_its_old_input_scale():
    layer = nn.Linear(64, 3)
    models.convert(
        layer, models.calibrate(layer, models.plan(layer, "bf16", activations="int8"), [X])
    )
    state = {"stored_input.scale": torch.tensor(1.0)}
    assert migrations.upgrade_state(layer, state, "") is None
    assert state["stored_weight_input_scale_for_int8_float32_per_tensor"] == 0x3F800000
    assert "plan" in migrations.upgrade_state(layer, old_state(), "")
