"""A converted model is counted, saved and searched as its library expects."""

import copy
import io
from collections import OrderedDict

import diffusers
import pytest
import torch
from families import mixture
from helpers import sqnr
from networks import flux, llama
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import model_methods


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "scheme", "embeddings"),
    [
        (llama, "nvfp4", True),
        (llama, "fp16", True),
        (llama, "int8_row", False),
        (lambda: mixture("GptOss"), "nvfp4", False),
        (lambda: flux()[0], "int8_row", False),
    ],
)
def test_a_model_gives_the_originals_count_and_dtype_and_its_true_bytes(make, scheme, embeddings):
    original = make()
    plan = models.plan(original, scheme, embeddings=embeddings)
    model = models.convert(copy.deepcopy(original), plan)
    for each in model, copy.deepcopy(model):
        assert each.num_parameters() == original.num_parameters()
        assert each.num_parameters(exclude_embeddings=True) == original.num_parameters(
            exclude_embeddings=True
        )
        assert each.get_memory_footprint() == plan.nbytes
        assert each.dtype == torch.float32
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable
    assert model.bfloat16().dtype == torch.bfloat16
    assert "num_parameters" not in vars(models.restore(model))


@pytest.mark.slow
@torch.no_grad()
def test_flux_loads_one_lora_and_then_another():
    converted, inputs = flux()
    keys = list(models.convert(converted, "fp8").state_dict())
    layer = "transformer.transformer_blocks.0.attn.to_q"
    lora = {
        f"{layer}.lora_A.weight": torch.randn(4, 64),
        f"{layer}.lora_B.weight": torch.randn(64, 4),
    }
    before, outputs = converted(*inputs).sample, []
    for model in models.restore(copy.deepcopy(converted)), copy.deepcopy(converted):
        pipeline = diffusers.FluxPipeline(
            diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model
        )
        for name in "first", "second":
            pipeline.load_lora_weights(dict(lora), adapter_name=name)
        outputs.append(model(*inputs).sample)
    assert sqnr(*outputs) > 60 > sqnr(before, outputs[1])

    file = io.BytesIO()
    torch.save(converted.state_dict(), file)
    assert list(torch.load(io.BytesIO(file.getvalue()))) == keys


class Library(nn.Sequential):
    """It has the methods that are replaced, in their simplest form."""

    load_lora_adapter = enable_layerwise_casting = None

    def num_parameters(self, only_trainable=False, exclude_embeddings=False):
        return sum(p.numel() for p in self.parameters() if p.requires_grad or not only_trainable)

    def save_pretrained(self, folder):
        return "its own", folder


def library_model(cls=Library):
    model = cls(nn.Embedding(7, 32), nn.Linear(32, 5), nn.Linear(32, 7, bias=False))
    model[2].weight = model[0].weight
    return models.convert(model, "nvfp4", embeddings=True)


def test_a_quantized_weight_counts_by_its_values_and_a_tied_one_once():
    model = library_model()
    assert model.num_parameters() == 7 * 32 + 5 * 32 + 5
    assert model.num_parameters(exclude_embeddings=True) == 5 * 32 + 5
    assert model.num_parameters(only_trainable=True) == 5
    mixed = models.convert(
        Library(nn.Linear(32, 5), nn.Linear(5, 3)), "nvfp4", overrides={"1": "bf16"}
    )
    assert mixed.num_parameters() == 33 * 5 + 6 * 3


@pytest.mark.parametrize(
    ("members", "has_adapters", "expected"),
    [
        ({}, False, "ours"),
        ({}, True, "ours"),
        ({"base_model_prefix": ""}, False, "ours"),
        ({"base_model_prefix": ""}, True, "its own"),
        ({"get_base_model": None}, False, "its own"),
    ],
)
def test_codes_are_saved_by_us_and_adapters_by_their_library(
    members, has_adapters, expected, monkeypatch
):
    monkeypatch.setattr(
        "dtype_bridge.checkpoints.saving.save_pretrained", lambda model, folder: ("ours", folder)
    )
    model = library_model(type("Own", (Library,), members))
    model._hf_peft_config_loaded = has_adapters
    assert model.save_pretrained("out") == (expected, "out")


def test_a_wrapper_and_a_model_with_no_codes_left_are_saved_by_their_own_method():
    wrapper = library_model(
        type("Wrapper", (nn.Sequential,), {"save_pretrained": Library.save_pretrained})
    )
    model = library_model()
    del model[:]
    assert wrapper.save_pretrained("out") == model.save_pretrained("out") == ("its own", "out")


def test_a_method_does_not_keep_its_model_alive_and_a_copy_has_its_own():
    model = library_model()
    twin, count = copy.deepcopy(model), model.num_parameters
    del model
    assert twin.num_parameters.model is twin
    with pytest.raises(db.ArgumentError, match="Keep a reference to it to call num_parameters"):
        count()


def test_a_state_dict_gives_a_quantized_weight_that_is_looked_up_and_lists_none():
    layers = OrderedDict(
        plain=nn.Linear(32, 5), adapted=nn.ModuleDict({"base_layer": nn.Linear(32, 3)})
    )
    model = models.convert(Library(layers), "nvfp4")
    state = model.state_dict()
    assert torch.equal(state["plain.weight"], model.plain.weight) and "plain.weight" not in state
    assert state["adapted.weight"].shape == (3, 32)
    with pytest.raises(KeyError, match="other.weight"):
        state["other.weight"]
    copies = (
        state.copy(),
        copy.copy(state),
        model.state_dict(prefix="a."),
        model.state_dict(destination=OrderedDict()),
    )
    assert {type(each) for each in copies} == {OrderedDict}
    assert vars(copy.copy(state)) == {"_metadata": state._metadata}
    del model
    with pytest.raises(KeyError):
        state["plain.weight"]


def test_only_the_models_that_hold_codes_get_the_methods_and_restore_takes_them_off():
    model = nn.Sequential(nn.ReLU(), Library(nn.Linear(8, 3)), Library(nn.Linear(8, 3)))
    model[2].num_parameters = users_own = object()
    for scheme in "int8", "fp8":
        models.convert(model, scheme, overrides={"2": "bf16"})
    assert ["save_pretrained" in vars(each) for each in (model, *model)] == [
        False,
        False,
        True,
        False,
    ]
    assert [len(each._state_dict_hooks) for each in (model, *model, model[1][0])] == [1, 0, 1, 0, 0]
    models.restore(model)
    assert "save_pretrained" not in vars(model[1]) and not model._state_dict_hooks
    assert model[2].num_parameters is users_own


def test_a_state_dict_gets_the_values_of_the_unset_tensors_that_it_has(monkeypatch):
    monkeypatch.setattr(model_methods, "unset_tensors", lambda model: [("absent", 1), ("bias", 2)])
    state = {"fc.bias": None}
    model_methods.read_unset_tensors(nn.Module(), state, "fc.", None)
    assert state == {"fc.bias": 2}
