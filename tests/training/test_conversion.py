import copy
import io
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from families import TOKENS, mixture
from helpers import ROOT, sqnr
from ranks import mesh_of, on_ranks, whole
from small_runs import entry_of, linears
from torch import nn
from torch.distributed.fsdp import fully_shard
from training_steps import gradients, llama
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import checkpoints, models, training
from dtype_bridge.models.plans.entries import OperatorPlan
from dtype_bridge.models.subclasses import LEFT_OUT
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.training import conversion
from dtype_bridge.training.layers import settings_of


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=4, vocab_size=96, **dropouts)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_converting_keeps_the_parameters_and_restoring_undoes_it(make):
    model = make()
    parameters, classes = dict(model.named_parameters()), list(map(type, model.modules()))
    keys, exact = list(model.state_dict()), gradients(model)
    assert training.convert(model, " MXFP8 ", skip=["lm_head"]) is model
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())
    assert list(model.state_dict()) == keys
    assert 0.005 < (gradients(model) - exact).norm() / exact.norm() < 0.1
    assert torch.equal(gradients(training.restore(model)), exact)
    assert list(map(type, model.modules())) == classes


def test_converting_again_replaces_the_recipe_and_the_choice_of_layers():
    model = llama()
    expected = gradients(training.convert(copy.deepcopy(model), "fp8", skip="mlp"))
    training.convert(training.convert(model, "nvfp4"), "fp8", skip="mlp")
    assert torch.equal(gradients(model), expected)


def test_a_model_on_a_recipe_is_copied_and_pickled():
    model, file = training.convert(llama(), training.Recipe("nvfp4", "nvfp4", None)), io.BytesIO()
    expected = gradients(model)
    torch.save(model, file)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.ones_(model.model.layers[0].self_attn.q_proj.weight)
    assert all(torch.equal(gradients(twin), expected) for twin in twins)


def test_version_1_of_a_pickled_model_on_a_recipe():
    stored = torch.load(ROOT / "tests/samples/training-v1.pt", weights_only=False)
    assert "recipe=nvfp4" in repr(stored["model"])
    torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.slow
@pytest.mark.driver
def test_layers_that_stay_unquantized_are_named():
    layers = {
        "own": Doubling(32, 32),
        "conv": nn.Conv1d(32, 32, 1),
        "encoder": nn.TransformerEncoderLayer(32, 2, 64),
        "odd": nn.Linear(32, 7),
    }
    with pytest.warns(UserWarning) as warned:
        model = training.convert(nn.ModuleDict(layers), "fp8", skip="linear2")
    left_out = ["own", "conv", "encoder.self_attn.out_proj"]
    assert [str(warning.message).split(": ")[-1] for warning in warned] == [
        f"{n}." for n in left_out
    ]
    report = training.check(model, "a100", rows=64, autocast="bf16")
    assert list(report) == ["encoder.linear1", "odd"]
    assert list(report.unquantized) == [*left_out, "encoder.linear2"]
    assert {support.status for support in report["odd"]} == {"emulated"}
    assert "a forward of its own" in repr(report) and "3 casts" in repr(report)


def test_experts_stay_unquantized_with_a_warning():
    with pytest.warns(UserWarning, match="experts are not trained in low precision"):
        training.convert(mixture("Mixtral"), "mxfp8")


def test_torchs_fast_path_does_not_bypass_the_recipe():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    with pytest.warns(UserWarning, match="MultiheadAttention"):
        training.convert(model, "nvfp4")
    expected = model(x)
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected)


def test_a_model_that_cannot_take_a_recipe_is_refused():
    with pytest.raises(db.ArgumentError, match="no linear layer.*only quantized linear layers"):
        training.convert(nn.Conv2d(3, 3, 3), "fp8")
    with pytest.raises(db.ArgumentError, match="models.restore"):
        training.convert(models.convert(llama(), "fp8"), "fp8")


@pytest.mark.slow
def test_a_whole_model_compiles_under_autocast():
    model = training.convert(llama(), "mxfp8", skip="lm_head")
    with torch.autocast("cpu", torch.bfloat16):
        expected = gradients(model)
        compiled = gradients(torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert (compiled - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_the_trainer_trains_and_saves_it(tmp_path):
    model = training.convert(llama(), "nvfp4", skip="lm_head")
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=12,
        learning_rate=3e-3,
        logging_steps=4,
        bf16=True,
        use_cpu=True,
        gradient_checkpointing=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    first, *_, last = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert last < first / 2
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-12")
    assert all(map(torch.equal, saved.parameters(), model.parameters()))


@pytest.mark.slow
@on_ranks(2)
def test_ddp_and_fsdp2_give_the_mean_of_each_ranks_gradients():
    def gradients(model, x):
        torch.manual_seed(1)
        model(x).square().sum().backward()
        return [whole(parameter.grad) for parameter in model.parameters()]

    rank = torch.distributed.get_rank()
    for recipe in "fp8", "nvfp4", training.Recipe("nvfp4", "nvfp4", None):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 40))
        inputs = torch.randn(2, 48, 64)
        *alone, ddp, model = [training.convert(copy.deepcopy(plain), recipe) for _ in range(4)]
        expected = [(a + b) / 2 for a, b in zip(*map(gradients, alone, inputs), strict=True)]
        ddp = nn.parallel.DistributedDataParallel(ddp)
        torch.testing.assert_close(gradients(ddp, inputs[rank]), expected)
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh_of(dp=2))
        torch.testing.assert_close(gradients(model, inputs[rank]), expected)
        torch.testing.assert_close(training.restore(model)(inputs[0]), plain(inputs[0]))
    with pytest.raises(ValueError, match="convert before sharding"):
        training.convert(model, "fp8")


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_torchs_encoder_is_evaluated_on_a_padded_batch():
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2
    ).eval()
    x, padding = torch.randn(2, 8, 64), torch.arange(8) >= torch.tensor([[8], [5]])
    expected = model(x, src_key_padding_mask=padding)
    assert (
        25 < sqnr(expected, training.convert(model, "mxfp8")(x, src_key_padding_mask=padding)) < 60
    )


def test_converting_for_inference_takes_the_recipe_off_every_layer(tmp_path):
    model = training.convert(llama(), training.Recipe(None, "nvfp4", None))
    with pytest.warns(UserWarning, match="call models.convert first"):
        checkpoints.save(model, tmp_path / "unquantized")
    assert "recipe" not in repr(models.convert(model, "nvfp4", skip="lm_head"))


def test_each_obstacle_is_warned_of_once_and_noted_on_its_layers(monkeypatch):
    model = linears("fc", "skipped", "sharded", "cast", "hooked")
    model.own, model.conv, model.table = Doubling(3, 3), nn.Conv1d(3, 3, 1), nn.Embedding(3, 3)
    model.attention, model.hooked.forward = nn.MultiheadAttention(4, 2), torch.relu
    monkeypatch.setattr(conversion, "is_managed_by_fsdp", lambda layer: layer is model.sharded)
    with warnings.catch_warnings(action="ignore"):
        plan = models.plan(model, "fp8", skip="skipped", overrides={"cast": "bf16"})
    operators = {":add#0": OperatorPlan(activations=PRESETS["fp8"]), ":mul#0": OperatorPlan()}
    with pytest.warns(UserWarning) as caught:
        training.convert(
            model, replace(plan, operators=operators, layers=plan.layers | {"gone": entry_of()})
        )
    assert [str(warning.message).removeprefix("Not quantized, since ") for warning in caught] == [
        "FSDP has sharded it: convert before sharding: sharded.",
        "only quantized linear layers are trained in low precision: cast, conv.",
        "its forward was replaced: hooked.",
        "it has a forward of its own: own.",
        "MultiheadAttention reads its weight, and does not call it: attention.out_proj.",
        "they are not layers: :add#0.",
    ]
    assert {warning.filename for warning in caught} == {__file__}
    assert [name for name, layer in model.named_modules() if settings_of(layer)] == ["fc"]
    noted = [vars(layer).get(LEFT_OUT) for layer in (model.fc, model.skipped, model.own)]
    assert noted == [None, "skipped", "it has a forward of its own"]


@pytest.mark.parametrize(
    ("recipe", "is_shared"),
    [("nvfp4", False), (training.Recipe(None, "nvfp4", None), True), (None, True)],
)
def test_fused_layers_share_a_scale_only_in_quantization_aware_training(recipe, is_shared):
    model = linears("gate_proj", "up_proj", "down_proj")
    training.convert(model, recipe or models.plan(model, "nvfp4"))
    fused = (model.gate_proj, model.up_proj) if is_shared else ()
    assert [settings_of(layer).fused for layer in model.children()] == [fused, fused, ()]


def test_a_plan_gives_each_layer_its_own_recipe_and_details():
    model = nn.Sequential(nn.Linear(32, 16), Conv1D(3, 16))
    plan = models.plan(
        model, "fp8", overrides={"1": {"scheme": "int8", "activations": "fp8", "rotate": 8}}
    )
    first, second = map(settings_of, training.convert(model, plan))
    assert first[:3] == (training.Recipe(None, "fp8", None), False, ((), None, None))
    assert second[:3] == (training.Recipe("fp8", "int8", None), True, ((), None, 8))


def test_a_cut_is_checked_before_any_layer_is_changed(monkeypatch):
    model = linears("a", "b")
    monkeypatch.setattr(conversion, "cut_of", lambda layer, _: "cut" if layer is model.b else None)
    monkeypatch.setattr(conversion, "check_cut", mock.Mock(side_effect=db.ArgumentError("Bad.")))
    with pytest.raises(db.ArgumentError, match="^b: Bad"):
        training.convert(model, "fp8")
    assert type(model.a) is nn.Linear


@pytest.mark.filterwarnings("ignore:Not quantized")
def test_only_the_layers_of_torchs_encoder_get_a_hook_and_restoring_removes_it():
    def hooked():
        return [
            name
            for name, layer in model.named_modules()
            if layer._forward_pre_hooks or layer._forward_hooks
        ]

    model = training.convert(
        nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 3)), "fp8"
    )
    assert hooked() == ["0.linear1", "0.linear2"]
    assert training.restore(model) is model and hooked() == []


def test_what_cannot_be_converted_is_refused_with_three_causes_at_most():
    model = linears(*"abcd")
    with pytest.raises(db.ArgumentError, match="on a recipe. a: skipped. b: skipped. c: skipped.$"):
        training.convert(model, "fp8", skip="*")
    with pytest.raises(db.ArgumentError, match="Give skip to models.plan"):
        training.convert(model, models.plan(model, "fp8"), skip="a")
    with pytest.raises(db.ArgumentError, match="e: The model has no such layer"):
        training.convert(model, models.plan(linears("e"), "fp8"))
    with pytest.raises(db.ArgumentError, match="must be an nn.Module"):
        training.restore("model")
