import copy
import io

import pytest
import torch
import transformers
from families import TOKENS, mixture
from helpers import ROOT, sqnr
from ranks import mesh_of, on_ranks, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from training_steps import gradients, llama

import dtype_bridge as db
from dtype_bridge import checkpoints, models, training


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
    with pytest.raises(db.ArgumentError, match="training.convert first"):
        training.check(llama(), "h100")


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
    for recipe in "fp8", "mxfp8", "nvfp4", training.Recipe("nvfp4", "nvfp4", None):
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
