"""What is fused between layers changes no result beyond rounding, and no gradient."""

import contextlib
import copy
from collections import Counter

import dry_run
import pytest
import torch
import transformers as tf
from helpers import sqnr
from networks import Function, llama, resnet
from torch import nn
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.fusion.calls import read_call
from dtype_bridge.models.fusion.nodes import name_of
from dtype_bridge.models.fusion.passes import fuse_in_place

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(3, 27).view(2, 12)
BOTH = pytest.mark.parametrize("exports", [False, True], ids=["compiled", "exported"])


def counted(graph):
    """Counts our operators, each with what is fused into it, and torch's by their names."""
    counts = Counter()
    for node in graph.nodes:
        if (call := read_call(node)) is None:
            counts[name_of(node).replace("linear", "theirs")] += 1
            continue
        activation = getattr(call.options, "activation", None)
        parts = [activation, "residual" in call.operands and "residual", call.options.out_scheme]
        counts[" ".join(map(str, [call.operator.name, *filter(None, parts)]))] += 1
    return counts


def fused(model, x, exports, dynamic=False):
    """Returns the fused model, and the counts of its graph."""
    if exports:
        module = models.fuse(torch.export.export(model, (x,)))
        return module, counted(module.graph)
    counts = Counter()

    def backend(module, inputs):
        counts.update(counted(fuse_in_place(module, inputs).graph))
        return module

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    if dynamic:
        x = x.clone()
        torch._dynamo.maybe_mark_dynamic(x, 1)
    compiled(x)
    return compiled, counts


def converted(model, x, scheme, activations):
    plan = models.plan(
        model, scheme, activations=activations, skip=["model.lm_head"] if x is TOKENS else []
    )
    return models.convert(model, models.calibrate(model, plan, [x], operators=False))


def logits(self, tokens):
    return self.model(tokens, use_cache=False).logits


@pytest.mark.slow
@BOTH
@torch.no_grad()
def test_a_llama_block_is_nine_operators(exports):
    model = converted(Function(logits, model=llama(num_hidden_layers=1)), TOKENS, "nvfp4", "nvfp4")
    module, counts = fused(model, TOKENS, exports)
    assert sqnr(model(TOKENS), module(TOKENS)) > 40
    ours = {
        name: count
        for name, count in counts.items()
        if "linear" in name or "norm" in name or "quantize" in name
    }
    assert ours == {
        "rms_norm nvfp4": 1, "linear": 4, "quantize_input": 1, "rms_norm residual nvfp4": 1,
        "gated_linear silu nvfp4": 1, "linear residual": 1,
    }  # fmt: skip


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.newest_torch
@torch.no_grad()
def test_that_block_takes_ten_launches_at_most_on_a_b200_and_is_right_there():
    plain = Function(logits, model=llama(num_hidden_layers=1, num_key_value_heads=2).bfloat16())
    model = converted(plain, TOKENS, "nvfp4", "nvfp4")
    expected = model(TOKENS)
    module, _ = fused(model, TOKENS, exports=False)
    with dry_run.on("b200") as launches:
        module(TOKENS)
        for kind in vars(launches).values():
            kind.clear()
        assert sqnr(expected, module(TOKENS)) > 15
    assert sum(map(len, vars(launches).values())) == 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme"), [("Gemma", "W8A8"), ("GPT2", "FP8_DYNAMIC"), ("Qwen3", "W8A8")]
)
@torch.no_grad()
def test_other_families_with_any_length(family, scheme):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 96}
    if family != "GPT2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32}
    inner = tf.AutoModelForCausalLM.from_config(getattr(tf, f"{family}Config")(**sizes)).eval()
    model = models.convert(Function(logits, model=inner), scheme, skip="model.lm_head")
    module, counts = fused(model, TOKENS, exports=False, dynamic=True)
    assert counts["quantize_input"] == 2  # Of the attention's result, and of the MLP's middle.
    assert min(sqnr(model(x), module(x)) for x in (TOKENS, TOKENS[:, :7].clone())) > 45


def mlp(self, x):
    normalized = functional.layer_norm(x + self.first(x), [64], self.gain)
    hidden = functional.dropout(functional.gelu(self.second(normalized)), 0.1, training=False)
    gated = functional.silu(self.third(hidden)) * self.fourth(hidden)
    return self.fifth(gated) + x


def network(forward, scheme="mxfp8", activations="mxfp8"):
    names = "first", "second", "third", "fourth", "fifth"
    layers = {name: nn.Linear(64, 64, bias=name == "second") for name in names}
    model = Function(forward, **layers, gain=nn.Parameter(torch.rand(64) + 1))
    return models.convert(model, scheme, activations=activations)


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("activations", [None, "mxfp8"])
def test_no_gradient_changes(exports, activations):
    model, x = network(mlp, activations=activations), torch.randn(8, 64, requires_grad=True)
    module, counts = fused(model, x, exports)
    assert counts["gelu"] == counts["silu"] == 0 and counts["linear residual"] >= 1
    outputs, direction = [each(x) for each in (model, module)], torch.randn(8, 64)
    gradients = [
        torch.autograd.grad(y, (x, model.gain, model.second.bias), direction) for y in outputs
    ]
    assert min(sqnr(*outputs), *map(sqnr, *gradients)) > 80


def relu_under_no_grad(self, x):
    scores = self.first(x)
    with torch.no_grad():
        gate = scores.relu()
    return gate * x


def sum_under_no_grad(self, x):
    y = self.first(x)
    with torch.no_grad():
        total = y + x
    return total * x


def product_under_no_grad(self, x):
    with torch.no_grad():
        y = self.first(x)
    return y + x


def residual_alone_has_a_gradient(self, x):
    return self.first(x.detach()) + x


def written_between_layers(self, x):
    x = x.clone()
    y = self.first(x)
    x.mul_(2)
    return functional.silu(y) * self.third(x) + x


def written_before_the_sum(self, x):
    x = x.clone()
    y = self.first(x)
    x[0] = 1
    return y + x


def sum_written_to_the_residual(self, x):
    total = x.clone()
    view = total[:4]
    total += self.first(x)
    return view * 2


def sum_read_before_the_norm(self, x):
    total = x + x.flip(0)
    doubled = total * 2
    return self.first(functional.rms_norm(total, [64])) * doubled


def sum_read_after_the_norm(self, x):
    total = x + x.flip(0)
    return self.first(functional.rms_norm(total, [64])) * total


def broadcast_and_scaled_sums(self, x):
    return (self.first(x) + x[0]) * torch.add(self.third(x), x, alpha=2)


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("wants_gradient", [False, True])
@pytest.mark.parametrize(
    "forward",
    [relu_under_no_grad, sum_under_no_grad, product_under_no_grad, residual_alone_has_a_gradient,
     written_between_layers, written_before_the_sum, sum_written_to_the_residual,
     sum_read_before_the_norm, sum_read_after_the_norm, broadcast_and_scaled_sums],
)  # fmt: skip
def test_modes_writes_and_other_readers_are_respected(forward, wants_gradient, exports):
    model, x = (
        network(forward).requires_grad_(False),
        torch.randn(8, 64, requires_grad=wants_gradient),
    )
    outputs = model(x), fused(model, x, exports)[0](x)
    assert sqnr(*outputs) > 80
    if wants_gradient:
        assert sqnr(*[torch.autograd.grad(y.square().sum(), x)[0] for y in outputs]) > 80


def projections(self, x):
    return torch.cat([self.q(x), self.k(x), self.v(x)])


@BOTH
@torch.no_grad()
def test_only_equal_static_scales_are_shared(exports):
    x, layers = torch.randn(8, 64), {name: nn.Linear(64, 16) for name in "qkv"}
    model = converted(Function(projections, **layers), x, "int8_row", "uint8")
    scale = "stored_weight_input_scale_for_uint8_float32_per_tensor"
    getattr(model.v, scale).view(torch.float32).mul_(2)
    module, counts = fused(model, x, exports)
    assert counts["quantize_input"] == 2 and torch.equal(module(x), model(x))
    getattr(module.k, scale).view(torch.float32).mul_(3)
    with pytest.raises(db.ArgumentError, match="come to differ"):
        module(x)


@pytest.mark.slow
@BOTH
@torch.no_grad()
def test_a_cnn_stays_in_int8(exports):
    x = torch.randn(4, 3, 12, 12)
    model = converted(resnet(), x, "int8_row", "int8")
    module, counts = fused(model, x, exports)
    assert counts["conv relu int8"] == 2 and sqnr(model(x), module(x)) > 45


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_inductor_takes_the_fused_graph(mode):
    torch.compiler.reset()
    model, x = network(mlp, "nvfp4", "mxfp4"), torch.randn(3, 64)
    with mode():
        compiled = torch.compile(copy.deepcopy(model), backend="dtype_bridge", fullgraph=True)
        assert sqnr(model(x), compiled(x)) > 80


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("inputs", ["int8", "uint8"])
def test_a_static_sum_is_rounded_alike_when_it_is_compiled(inputs):
    model, x = (
        Function(lambda self, x: (x + x.mT, self.layer(x)), layer=nn.Linear(64, 1)),
        torch.randn(64, 64),
    )
    models.convert(
        model, models.calibrate(model, models.plan(model, "int8_row", activations=inputs), [x])
    )
    x = x * 2
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, fullgraph=True)(x)[0], model(x)[0])
    assert not torch.equal(model(x)[0][3:, 3:], (x + x.mT)[3:, 3:])
