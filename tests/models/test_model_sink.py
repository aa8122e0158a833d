"""A model in memory takes converted weights, calibrated values and a checkpoint's tensors."""

from unittest import mock

import pytest
import torch
from converted_models import (
    tied_pair,
)
from families import experts_of, mixture
from helpers import assert_same_quantized
from networks import Function, mlp
from torch import nn
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.models import model_sink
from dtype_bridge.models.layers.storage import held, stored_weights, tie_id_of
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.sources import Conversion
from dtype_bridge.tensors.schemes import PRESETS


def stored(value, identity=None, **fields):
    return model_sink.LoadedTensor("on_disk", lambda: value, identity or id(value), **fields)


def load(model, tensors, cache_scales=None, **options):
    survey, finish = Survey(model), mock.Mock()
    sink = model_sink.ModelSink(
        survey, model_sink.Loaded(tensors, cache_scales or {}, finish, **options)
    )
    sink.write(models.Plan(layers={}), Conversion(ModelSource(survey), {}))
    finish.assert_called_once()
    return model


def in_int8(*shape):
    return db.quantize(torch.randn(shape), "int8_row")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_quantized_weight_is_loaded_as_it_is_with_how_its_input_is_treated(device):
    q, model = in_int8(3, 8), nn.Sequential(nn.Linear(8, 3, device=device).half())
    how = {"activations": PRESETS["int8"], "rotate": 8, "compute": torch.bfloat16}
    load(
        model,
        {
            "0.weight": stored(q, input_scales={"scale": torch.tensor(0.5)}, **how),
            "0.bias": stored(torch.ones(3)),
        },
    )
    assert_same_quantized(models.quantized_weight(model[0]), q._with(dtype=torch.float16))
    assert_close(model[0].bias.data, torch.ones(3).half())
    plan = stored_weights(model[0])["weight"].entry
    assert {name: getattr(plan, name) for name in how} == how and (
        plan.tied_to,
        plan.held_groups,
    ) == (None, 1)
    assert model[0].stored_weight_input_scale_for_int8_float32_per_tensor.view(torch.float32) == 0.5


def test_loading_replaces_all_that_the_model_held_and_did():
    model = models.convert(nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 3)), "fp8")
    load(model, {"0.weight": stored(torch.ones(8, 3).T)}, {"1": {"k_scale": torch.ones(1)}})
    assert [type(layer) for layer in model] == [nn.Linear] * 2
    assert model[0].weight.is_contiguous() and model[1].stored_kv_cache.k_scale == 1


def test_a_parameter_of_any_module_may_be_quantized_and_a_buffer_is_dequantized():
    model, q = Function(None, kernel=torch.ones(3, 8)), in_int8(3, 8)
    model.register_buffer("table", torch.ones(3, 8))
    load(model, {"kernel": stored(q), "table": stored(q, 1)})
    assert torch.equal(model.kernel, q.dequantize()) and torch.equal(
        model._buffers["table"], q.dequantize()
    )
    plan = stored_weights(model)["kernel"].entry
    assert (plan.type, plan.out_axes, plan.in_axis) == ("Function", (0,), -1)


def test_a_grouped_transposed_convolution_takes_a_checkpoints_ungrouped_rows():
    q = db.quantize(torch.randn(6, 2, 3), "int8_row", (0, 2))
    assert torch.equal(
        load(nn.ConvTranspose1d(6, 4, 3, groups=2), {"weight": stored(q)}).weight, q.dequantize()
    )


ONES = torch.ones(32, 32)


@pytest.mark.parametrize(
    ("first", "second", "stay_tied"),
    [
        (ONES, ONES, True),
        (ONES, ONES.clone(), True),
        (ONES, -ONES, False),
        (db.quantize(ONES, "int8"), db.quantize(ONES, "int8"), True),
        (db.quantize(ONES, "int8"), db.quantize(2 * ONES, "int8"), False),
        (db.quantize(ONES, db.Scheme("int8", 32)), db.quantize(ONES, "int8_row"), False),
        (db.quantize(ONES, "int8"), ONES, False),
    ],
    ids=lambda value: "",
)
def test_tied_weights_stay_tied_unless_the_checkpoint_has_them_differ(first, second, stay_tied):
    model = load(tied_pair(), {"0.weight": stored(first), "1.weight": stored(second)})
    assert (tie_id_of(held(model[0], "weight")) == tie_id_of(held(model[1], "weight"))) == stay_tied
    assert torch.equal(
        model[1].weight, second if isinstance(second, torch.Tensor) else second.dequantize()
    )


def test_a_module_with_two_names_is_converted_once_under_the_first():
    layer, q = nn.Linear(8, 3), in_int8(3, 8)
    load(nn.Sequential(layer, layer), dict.fromkeys(["0.weight", "1.weight"], stored(q)))
    assert (
        stored_weights(layer)["weight"].entry.module == "0"
        and not stored_weights(layer)["weight"].tie.is_shared
    )


def test_a_value_that_overflows_is_refused_by_its_name_on_disk():
    with pytest.raises(CheckpointError, match="on_disk holds 1e\\+06, which overflows"):
        load(nn.Linear(8, 3).half(), {"bias": stored(torch.full((3,), 1e6))})


def test_a_device_may_be_given_and_a_part_needs_no_unsaved_buffers():
    layer = nn.Linear(8, 3)
    layer.register_buffer("table", torch.ones(1, device="meta"), persistent=False)
    with pytest.raises(CheckpointError, match="table is on the meta device"):
        load(layer, {})
    assert load(
        layer, {"bias": stored(torch.ones(3))}, is_whole=False, device=torch.device("meta")
    ).bias.is_meta
    layer._init_weights = lambda module: module.table.fill_(7)
    assert load(layer, {}).table == 7


@pytest.mark.parametrize("restores", [False, True])
def test_calibrated_values_are_written_and_other_layers_restored_only_on_request(restores):
    model = models.convert(mlp(), "int8")
    survey = Survey(model)
    calibrated = {"1.weight": torch.zeros(96), "0.weight": in_int8(96, 64)}
    sink = model_sink.ModelSink(survey, restores=True) if restores else model_sink.ModelSink(survey)
    sink.write(models.Plan(layers={}), Conversion(ModelSource(survey), {}, calibrated))
    assert not model[1].weight.any() and (type(model[0]) is nn.Linear) == restores


def test_a_stack_that_a_second_plan_skips_keeps_its_codes():
    model = nn.ModuleDict({"experts": experts_of(mixture("Mixtral"))})
    before = models.quantized_weight(models.convert(model, "mxfp4").experts, "down_proj")
    models.convert(model, "int8_row", skip="down_proj")
    assert_same_quantized(models.quantized_weight(model.experts, "down_proj"), before)
    assert models.quantized_weight(model.experts, "gate_up_proj").scheme == PRESETS["int8_row"]


def test_a_layer_under_fsdp_is_refused_before_any_work():
    layer = nn.Linear(8, 3)
    survey, plan = Survey(layer), models.plan(layer, "int8")
    arguments = plan, Conversion(None, plan.layers)
    assert model_sink.ModelSink(survey).unwritable(*arguments) == ()
    layer._is_fsdp_managed_module = True
    with pytest.raises(db.ArgumentError, match="sharded by FSDP"):
        model_sink.ModelSink(survey).unwritable(*arguments)
