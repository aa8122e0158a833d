from types import SimpleNamespace

import pytest
import torch
from networks import Function
from small_runs import entry_of, linears, small_experts
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.plans.inventory import Survey, check_model


def test_layers_that_cannot_be_converted_say_why():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(normed, nn.LazyLinear(4), nn.Embedding(4, 4, max_norm=1))
    reasons = [e.reason for e in models.plan(model, "fp8", embeddings=True).layers.values()]
    for reason, word in zip(reasons, ["computed", "Uninitialized", "max_norm"], strict=True):
        assert word in reason


def test_an_entry_describes_its_layer():
    layers = {"fc": nn.Linear(96, 5).half(), "up": nn.ConvTranspose1d(6, 9, 2, groups=3)}
    fc, up, gate_up, down = Survey(Function(None, **layers, stack=small_experts())).layers.values()
    assert fc == entry_of(dtype=torch.float16, bias_values=5, bias_bytes=10, held_bytes=970)
    assert (up.shape, up.out_axes, up.in_axis, up.transposed_groups) == ((6, 3, 2), (1,), 0, 3)
    assert (gate_up.tensor_name, gate_up.batch_dims) == ("stack.gate_up_proj", 1)
    assert (down.weight, down.held_bytes) == ("down_proj", 5 * 6 * 10 * 4)


def test_each_tensor_is_counted_once_whatever_holds_it():
    model = nn.ModuleDict({name: nn.Linear(7, 3) for name in "abc"} | {"norm": nn.BatchNorm1d(5)})
    model.b.weight, model.c.bias, model.alias = model.a.weight, model.a.bias, model.c
    model.a.steps = nn.Parameter(torch.zeros(11, dtype=torch.int8), requires_grad=False)
    survey = Survey(model)
    sizes = {name: (entry.held_bytes, entry.tied_to) for name, entry in survey.layers.items()}
    assert sizes == {"a": (84 + 12, None), "b": (12, "a"), "c": (84, None)}
    assert list(survey.others) == ["a.steps", "norm.weight", "norm.bias"]
    assert survey.other_bytes == 11 + 4 * 5 * 4 + 8
    assert (survey.tie("b"), survey.tie("c"), survey.aliases[model.c]) == (
        ["a", "b"],
        ["c"],
        ["c", "alias"],
    )


def with_attribute(name, value):
    layer = nn.Linear(7, 3, bias=False)
    setattr(layer, name, value)
    return layer


def frozen(values):
    return nn.Parameter(values, requires_grad=False)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("weight", frozen(torch.eye(3).to_sparse()), "its weight is sparse"),
        ("weight", frozen(torch.ones(3, 7, dtype=torch.int8)), "its weight is torch.int8"),
        ("weight", frozen(torch.ones(7)), "a weight of shape (7,) has no distinct axes (0, 1)"),
        ("weight", frozen(torch.ones(())), "a weight of shape () has no distinct axes (0, 1)"),
        ("forward", torch.relu, "its forward was replaced"),
        ("stored_weight_x", 3, "it has an attribute stored_weight_x of its own"),
        ("stored_weight_x", nn.ReLU(), "it has an attribute stored_weight_x of its own"),
    ],
)
def test_a_layer_with_an_obstacle_has_its_parameters_among_the_others(name, value, reason):
    survey = Survey(with_attribute(name, value))
    assert (survey.layers[""].reason, survey.layers[""].held_bytes) == (reason, 0)
    assert list(survey.others) == ["weight"]


@pytest.mark.parametrize(
    ("out_axis", "in_axis", "fits"),
    [
        (-3, 2, True),
        (1, -1, True),
        (0, 1, True),
        (-4, 1, False),
        (1, 3, False),
        (1, 5, False),
        (2, -1, False),
        (0, -3, False),
    ],
)
def test_a_registered_layers_axes_must_exist_and_differ(out_axis, in_axis, fits):
    class Own(Function):
        pass

    models.register_layer(Own, "table", out_axis=out_axis, in_axis=in_axis)
    assert (Survey(Own(None, table=torch.ones(2, 3, 4))).layers["table"].reason == "") is fits
    with pytest.raises(db.ArgumentError, match=r"\(the model\) has no 'table'"):
        Survey(Own(None))


def test_a_lazy_or_computed_weight_has_no_shape_and_no_tie():
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(7, 3, bias=False))
    survey = Survey(nn.Sequential(nn.LazyLinear(3), computed))
    assert [entry.shape for entry in survey.layers.values()] == [(), ()]
    assert (survey.tie("1"), survey.other_bytes) == (["1"], (21 + 3) * 4)


def test_a_layer_under_pefts_parameter_wrapper_is_left():
    model = linears("wrapped.base_layer", "wrapped.other", "plain.base_layer")
    model.wrapped.parameter_name = "weight"
    reasons = [entry.reason for entry in Survey(model).layers.values()]
    assert reasons == ["a peft adapter is added to its weight at each call", "", ""]


def test_a_converted_model_is_described_as_the_original_with_what_it_holds_now():
    model = nn.Sequential(nn.Linear(96, 5), nn.Linear(5, 3))
    survey = Survey(models.convert(model, "fp8", overrides={"1": "bf16"}))
    quantized, cast = survey.layers.values()
    assert quantized == entry_of(module="0", bias_values=5, bias_bytes=20, held_bytes=484 + 20)
    assert (cast.dtype, cast.bias_bytes, cast.held_bytes) == (torch.float32, 12, 2 * 18)
    assert (survey.other_bytes, survey.tie("0")) == (0, ["0"])
    saved = {tensor.name: tensor.dtype for tensor in survey.saved_tensors()}
    assert saved == dict.fromkeys(["0.weight", "0.bias", "1.weight", "1.bias"], torch.float32)


def test_the_scales_of_operators_and_caches_are_no_part_of_the_model():
    model = linears("fc")
    model.register_buffer("stored_operator_scales", torch.ones(3))
    model.stored_kv_cache = nn.Module()
    model.stored_kv_cache.register_buffer("k_scale", torch.ones(1))
    survey = Survey(model)
    assert (list(survey.modules), survey.other_bytes) == (["", "fc"], 0)
    assert [tensor.name for tensor in survey.saved_tensors()] == ["fc.weight"]


def test_saved_tensors_are_those_of_a_state_dict_under_every_name():
    model = linears("a", "b")
    model.b.weight = model.a.weight
    model.b.register_buffer("kept", torch.ones(3, dtype=torch.int8))
    model.b.register_buffer("unsaved", torch.ones(3), persistent=False)
    first, second, kept = tensors = list(Survey(model).saved_tensors())
    assert [tensor.name for tensor in tensors] == list(model.state_dict())
    described = [(tensor.label, tensor.is_parameter) for tensor in tensors]
    assert described == [("a", True), ("b", True), ("b.kept", False)]
    assert first.identity == second.identity != kept.identity and kept.dtype == torch.int8


def test_a_module_computes_where_it_is_sent_or_where_its_first_tensor_is():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Linear(3, 3, device="meta")), nn.Linear(3, 3))
    survey = Survey(model)
    assert [survey.device_of(name).type for name in ("", "0", "1", "2")] == ["meta", "cpu"] * 2
    assert survey.tensors(model[2])["bias"].equal(model[2].bias)
    survey.places = {model[1][0]: SimpleNamespace(device=torch.device("cuda", 3))}
    assert survey.device_of("1") == torch.device("cuda", 3)


def test_stand_ins_count_as_modules():
    assert list(Survey(linears("a"), {"b": nn.Linear(3, 3)}).layers) == ["a", "b"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_as_a_model_and_passed_over_as_a_part():
    scripted = torch.jit.script(nn.Linear(3, 3))
    survey = Survey(nn.Sequential(scripted))
    assert (survey.layers, list(survey.aliases.values()), survey.other_bytes) == ({}, [[""]], 48)
    for model, message in (scripted, "TorchScript"), ("llama", "but is a str"):
        with pytest.raises(db.ArgumentError, match=message):
            check_model(model)


def roles(model, embeddings=False):
    reserved = Survey(model).reservations(embeddings)
    assert all(each.must_be_named is True for each in reserved.values())
    return {
        name: each.reason.removesuffix(", converted only on request")
        for name, each in reserved.items()
    }


def test_routers_adapters_and_embeddings_are_converted_only_on_request():
    gates = "moe.gate.fc", "moe.experts.0.gate", "mlp.gate", "mlp.router"
    model = linears(*gates, "q.lora_A.x", "q.base_layer", "m.original_module")
    model.q.adapter_layer_names = ["lora_A"]
    model.table = nn.Embedding(3, 3)
    model.dense = type("Dense", (nn.Sequential,), {"__module__": "sentence_transformers.x"})(
        nn.Linear(3, 3)
    )
    expected = {
        "moe.gate.fc": "a router",
        "q.lora_A.x": "an adapter",
        "m.original_module": "an adapter",
        "dense.0": "saved only unquantized by sentence-transformers",
    }
    assert roles(model, embeddings=True) == expected
    assert roles(model) == expected | {"table": "an embedding"}


def test_a_hugging_face_model_reserves_any_router_and_what_it_lists_below_itself():
    class Pretrained(nn.ModuleDict):
        save_pretrained = None
        _keep_in_fp32_modules = ("wo", "inner")

    model = linears("wo", "plain.wo")
    model.plain._keep_in_fp32_modules = ["wo"]
    model.inner = Pretrained(
        dict(linears("router", "a.wo", "wo_b", "gate", "xout").named_children())
    )
    assert roles(model) == {
        "inner.router": "a router",
        "inner.a.wo": "kept in high precision by the model",
    }
