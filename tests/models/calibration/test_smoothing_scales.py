"""Smoothing and rotation: they change no function, and shrink the error of quantized inputs."""

import copy
import dataclasses
import types

import peft
import pytest
import scipy.linalg
import torch
import transformers as tf
from helpers import ROOT, sqnr
from networks import Function, held_bytes, llama
from torch import nn

import dtype_bridge as db
from dtype_bridge import checkpoints, models

TOKENS = torch.randint(96, (4, 32), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("size", [2, 32, 512])
def test_the_transform_is_scipys_matrix_on_each_run(size, axis):
    x, signs = torch.randn(1024, 1024).double(), torch.randn(size).sign()
    matrix = signs[:, None] * torch.from_numpy(scipy.linalg.hadamard(size)) / size**0.5
    blocks = torch.block_diag(*[matrix.double()] * (1024 // size))
    expected = x @ blocks if axis == -1 else blocks.T @ x
    torch.testing.assert_close(db.hadamard(x, size, axis, signs), expected)
    torch.testing.assert_close(db.hadamard(db.hadamard(x, size, axis), size, axis), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((12,), "power of two"),
        ((16,), "no multiple"),
        ((8, 2), "no axis"),
        ((8, 1, torch.ones(4)), "signs"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(db.ArgumentError, match=message):
        db.hadamard(torch.ones(2, 24), *arguments)


def with_outliers(family):
    """A few channels of each norm are far larger, and their weights as much smaller."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **SIZES, **heads))
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if parameter.dim() == 1 and ("norm" in name or "ln_" in name):
            parameter.uniform_(0.5, 1.5)[::16] *= 30
        elif parameter.dim() == 2 and any(
            word in name for word in ("q_", "k_", "v_", "gate", "up_", "fc1")
        ):
            parameter[:, ::16] /= 30
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma", "opt"])
def test_smoothing_helps_and_adds_nothing_to_the_model(family):
    model = with_outliers(family)
    options = {"activations": "int8_row", "skip": "lm_head", "batches": [TOKENS]}
    plain, smoothed = (
        models.convert(copy.deepcopy(model), "int8_row", smooth=smooth, **options)
        for smooth in (False, True)
    )
    errors = [
        sqnr(model(TOKENS).logits, converted(TOKENS).logits) for converted in (plain, smoothed)
    ]
    assert errors[1] > errors[0] + 6
    assert held_bytes(smoothed) == held_bytes(plain) and repr(smoothed) == repr(plain)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.fc(y := self.norm(x)) + y,
        lambda self, x: self.fc(self.norm(x).tanh()),
        lambda self, x: self.fc(self.norm(x)) + self.norm.weight,
        lambda self, x: self.fc(self.norm(x)) + self.fc(x),
        lambda self, x: self.fc(self.norm(x).flip(-1)),
    ],
)
def test_a_norm_that_anything_else_reads_is_not_smoothed(forward):
    model, x = Function(forward, norm=nn.LayerNorm(32), fc=nn.Linear(32, 32)), torch.randn(64, 32)
    model.norm.weight.data[::8] = 10
    expected = model(x)
    with pytest.warns(UserWarning, match="Nothing was smoothed"):
        models.convert(model, "int8_row", batches=[x], smooth=True)
    assert sqnr(expected, model(x)) > 35


def test_a_rotated_layer_multiplies_the_rotated_operands_and_keeps_its_weights_meaning():
    layer, x = nn.Linear(64, 8, bias=False), torch.randn(5, 64)
    w = layer.weight.detach().clone()
    left, right = (db.quantize(db.hadamard(t, 32), "mxfp8").dequantize() for t in (x, w))
    models.convert(layer, "mxfp8", activations="mxfp8", rotate=32)
    torch.testing.assert_close(layer(x), left @ right.T)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    assert sqnr(w, layer.weight) > 28 and sqnr(w, models.restore(layer).weight) > 28


def test_a_state_dict_does_not_load_under_another_rotation():
    rotated, plain = (models.convert(nn.Linear(64, 8), "fp8", rotate=size) for size in (32, None))
    with pytest.raises(RuntimeError, match="rotate"):
        plain.load_state_dict(rotated.state_dict())


def test_a_layer_that_cannot_be_rotated_is_named():
    with pytest.warns(UserWarning, match="so these are not: 1"):
        models.plan(nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 8)), "fp8", rotate=32)


def test_generating_with_a_quantized_cache_equals_running_the_whole_sequence():
    model = llama()
    models.convert(model, "fp8_row", kv_cache="fp8", batches=[TOKENS])
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(TOKENS[:1], do_sample=False, **options)
    whole = model(generated.sequences, use_cache=False).logits[:, -2]
    assert sqnr(whole, generated.logits[-1]) > 50
    assert sqnr(whole, models.restore(model)(generated.sequences).logits[:, -2]) < 50


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stored_rotations_and_kv_caches_still_open():
    """Version 3 of plans and checkpoints, and version 4 of state dicts."""
    samples = ROOT / "tests/samples"
    stored = torch.load(samples / "state-v4.pt")
    loaded = checkpoints.from_pretrained(samples / "checkpoint-v3")
    fresh = tf.LlamaForCausalLM(loaded.config).eval()
    models.convert(fresh, models.Plan.load(samples / "plan-v3.json")).load_state_dict(
        stored["state"]
    )
    for model in loaded, fresh:
        torch.testing.assert_close(model(stored["x"]).logits, stored["y"])


def test_an_inactive_adapter_survives_smoothing():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(with_outliers("llama"), config)
    model.add_adapter("other", config)
    smoothed = models.convert(copy.deepcopy(model), "int8_row", batches=[TOKENS], smooth=True)
    for each in model, smoothed:
        each.set_adapter("other")
    assert sqnr(model(TOKENS).logits, smoothed(TOKENS).logits) > 25


def test_a_second_conversion_keeps_the_caches_scales():
    model = tf.MptForCausalLM(tf.MptConfig(d_model=64, n_heads=2, n_layers=1, vocab_size=96))
    models.convert(model, "fp8_row", kv_cache="fp8", batches=[TOKENS])
    models.convert(model, "int8_row", skip="attn")
    assert sum(key.endswith("k_scale") for key in model.state_dict()) == 1
    assert model(TOKENS, use_cache=False).logits.isfinite().all()


def smoothed_only(model, batches, **options):
    """Smooths for a layer in int8, which keeps the outputs within a percent or so."""
    return models.convert(model, "int8_row", batches=batches, smooth=True, **options)


def outlier_norm(first=0):
    norm = nn.LayerNorm(64)
    norm.weight.data[first::8] = 10.0
    return norm


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_norm_that_adds_one_to_large_weights_is_smoothed_rightly():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 96}
    config = tf.Gemma3TextConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    model = tf.Gemma3ForCausalLM(config).eval().requires_grad_(False)
    norm, v_proj = model.model.layers[0].input_layernorm, model.model.layers[0].self_attn.v_proj
    norm.weight.copy_(torch.logspace(0, 2.5, 64) - 0.9)
    before, expected = norm.weight.clone(), v_proj(norm(torch.eye(64)))
    smoothed_only(model, list(torch.randint(96, (4, 1, 64))), skip=["v_proj"])
    assert not torch.equal(norm.weight, before)
    torch.testing.assert_close(v_proj(norm(torch.eye(64))), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "tie", ["linears", "norms", "one layer called twice", "beside a skipped one"]
)
def test_tied_layers_are_smoothed_together(tie):
    layers = [outlier_norm(), nn.Linear(64, 64), nn.Tanh(), outlier_norm(3), nn.Linear(64, 64)]
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(512, 64)
    if tie == "linears":
        model[4].weight = model[1].weight
    elif tie == "one layer called twice":
        model[4] = model[1]
    else:
        model[3].weight = model[0].weight
    expected, before = model(x), [model[index].weight.clone() for index in (0, 3)]
    smoothed_only(model, x.split(128), skip=["4"] if "skipped" in tie else [])
    assert sqnr(expected, model(x)) > 33
    assert not any(map(torch.equal, before, [model[0].weight, model[3].weight]))


@dataclasses.dataclass
class Outputs:
    embedding: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize("container", [Outputs, types.SimpleNamespace])
@pytest.mark.parametrize("run", [lambda model, x: model(x), lambda model, x: model(x).logits])
def test_a_norm_whose_output_is_returned_is_not_smoothed(container, run):
    def forward(self, x):
        embedding = self.norm(x)
        return container(embedding=embedding, logits=self.head(embedding))

    model, x = Function(forward, norm=outlier_norm(), head=nn.Linear(64, 8)), torch.randn(256, 64)
    expected = model(x).embedding
    with pytest.warns(UserWarning, match="Nothing was smoothed"):
        smoothed_only(model, [x], run=run)
    assert torch.equal(model(x).embedding, expected)


class Block(nn.Module):
    """`hidden` reads the norm's output in a way that no analysis in Python can see."""

    def __init__(self, hidden=None):
        super().__init__()
        self.norm, self.dense, self.hidden = outlier_norm(), nn.Linear(64, 64), hidden

    def forward(self, x):
        normalized = self.norm(x)
        return x + self.dense(normalized) + (self.hidden(normalized) if self.hidden else 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_a_run_finds_the_one_group_that_changes_the_outputs(precision):
    hidden = torch.jit.CompilationUnit("def third(x):\n  return x / 3\n").third
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = nn.Sequential(*[Block(hidden if index == 3 else None) for index in range(6)]).to(dtype)
    x = torch.randn(512, 64, dtype=dtype)
    expected, before = model(x), copy.deepcopy([block.norm.weight for block in model])
    run = torch.autocast("cpu", enabled=precision == "autocast")(lambda model, x: model(x))
    with pytest.warns(UserWarning, match=r"outputs stay the same: 3\.norm\.$"):
        smoothed_only(model, x.split(128), run=run)
    unchanged = [
        torch.equal(block.norm.weight, old) for block, old in zip(model, before, strict=True)
    ]
    assert unchanged == [index == 3 for index in range(6)] and sqnr(expected, model(x)) > 30


def test_a_group_that_only_a_later_batch_reaches_is_checked_too():
    hidden = torch.jit.CompilationUnit("def same(x):\n  return x + 0\n").same
    model = Function(
        lambda self, x, which: self.blocks[which](x), blocks=nn.ModuleList([Block(), Block(hidden)])
    )
    with pytest.warns(UserWarning, match=r"stay the same: blocks\.1\.norm\.$"):
        smoothed_only(model, [(torch.randn(64, 64), which) for which in (0, 0, 1)])


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_that_draws_noise_passes_the_check():
    def forward(self, x, generator):
        return self.block(x + torch.randn(x.shape, generator=generator) + torch.randn_like(x))

    model = Function(forward, block=Block())
    smoothed_only(model, [(torch.randn(256, 64), torch.Generator())])
    assert model.block.norm.weight.max() < 10
