"""A norm whose result is only quantized becomes one operator, with any sum before it."""

import pytest
import torch
import transformers as tf
from converted_models import (
    X,
)
from fused_models import SHORT_TOKENS, fused, logits
from helpers import sqnr
from networks import Function
from torch import nn
from torch.nn import functional
from traced_graphs import (
    ROWS,
    W,
    our_calls,
    quantized,
    rewritten,
    scale_bits,
    steps_of,
)

from dtype_bridge import models
from dtype_bridge.models.fusion import norms
from dtype_bridge.models.fusion.passes import fuse_in_place
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.filterwarnings("ignore::UserWarning")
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
    module, counts = fused(model, SHORT_TOKENS, exports=False, dynamic=True)
    assert counts["quantize_input"] == 2  # Of the attention's result, and of the MLP's middle.
    assert min(sqnr(model(x), module(x)) for x in (SHORT_TOKENS, SHORT_TOKENS[:, :7].clone())) > 45


GAIN, SHIFT = W[0], W[1]


def rms(x, power=2, dim=-1, keepdim=True, **options):
    return x * torch.rsqrt(x.pow(power).mean(dim, keepdim=keepdim, **options) + 0.25)


def fused_norms(function, *arguments, **options):
    return rewritten(norms.rewrite, function, *arguments or [ROWS], **options)


@pytest.mark.parametrize(
    ("norm", "name", "eps"),
    [
        (lambda x: functional.layer_norm(x, [32], GAIN, SHIFT, 0.25), "layer_norm", 0.25),
        (lambda x: torch.layer_norm(x, [32], GAIN, SHIFT, 0.25), "layer_norm", 0.25),
        (lambda x: torch.layer_norm(x, [32]), "layer_norm", 1e-5),
        (lambda x: functional.layer_norm(x, x.shape[-1:]), "layer_norm", 1e-5),
        (lambda x: torch.rms_norm(x, [32], GAIN, 0.25), "rms_norm", 0.25),
        (lambda x: functional.rms_norm(x, [32]), "rms_norm", 2**-23),
        (lambda x: rms(x) * GAIN, "rms_norm", 0.25),
        (lambda x: torch.mul(GAIN, rms(x, dim=[-1])), "rms_norm", 0.25),
        (lambda x: rms(x.to(torch.float64), dim=(-1,)).float() * GAIN, "rms_norm", 0.25),
        (lambda x: (rms(x.to(torch.float64)) * GAIN).type_as(x), "rms_norm", 0.25),
        (lambda x: x * torch.rsqrt(torch.mean(x**2, -1, True) + 0.25) * GAIN, "rms_norm", 0.25),
        (
            lambda x: x * torch.rsqrt(torch.mean(input=x**2, dim=-1, keepdim=True) + 1) * GAIN,
            "rms_norm",
            1,
        ),
    ],
)
def test_each_spelling_of_a_norm_is_fused(norm, name, eps):
    (call,) = our_calls(fused_norms(lambda x: quantized(norm(x))))
    assert (call.operator.name, call.options.eps, call.options.out_scheme) == (
        name,
        eps,
        PRESETS["mxfp8"],
    )


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: x.neg(),
        lambda x: x * x,
        lambda x: functional.layer_norm(x, [5, 32]),
        lambda x: functional.layer_norm(x, [32], eps=x.size(0) / 10),
        lambda x: rms(x),
        lambda x: rms(x) + GAIN,
        lambda x: rms(x) * 2,
        lambda x: rms(x) * x,
        lambda x: rms(x) * GAIN[:1],
        lambda x: rms(x) * GAIN.long(),
        lambda x: rms(x, power=4) * GAIN,
        lambda x: rms(x, dim=0) * GAIN,
        lambda x: rms(x, dim=-2) * GAIN,
        lambda x: rms(x[0], keepdim=False) * GAIN,
        lambda x: rms(x, dtype=torch.float32) * GAIN,
        lambda x: rms(x).to(torch.int32) * GAIN,
        lambda x: rms(x.half().float()) * GAIN,
        lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1) * GAIN,
        lambda x: x * torch.rsqrt(x.pow(2).amax(-1, keepdim=True) + 1) * GAIN,
        lambda x: x * torch.rsqrt(x.sin().pow(2).mean(-1, keepdim=True) + 1) * GAIN,
        lambda x: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 1, alpha=2)) * GAIN,
        lambda x: rms(x.T.contiguous().T) * GAIN,
        lambda x: (functional.rms_norm(x, [32]), x.neg_())[0],
        lambda x: (rms(x), x.neg_())[0] * GAIN,
    ],
)
def test_anything_else_stays(norm):
    assert not our_calls(fused_norms(lambda x: quantized(norm(x))))


@pytest.mark.parametrize(
    ("scheme", "static", "axis", "is_fused"),
    [
        ("int8_row", [], -1, True),
        ("fp8", [0.5], -1, True),
        ("fp8", [], -1, False),
        ("mxfp6", [], -1, False),
        ("fp8", [0.5], -2, False),
        ("fp8", [0.5], 0, False),
    ],
)
def test_only_what_one_kernel_quantizes_by_rows_is_fused(scheme, static, axis, is_fused):
    graph = fused_norms(
        lambda x: quantized(torch.rms_norm(x, [32]), scheme, *map(scale_bits, static), axis=axis)
    )
    assert bool(our_calls(graph)) == is_fused


def read_after(x, other):
    total = x + other
    return quantized(rms(total) * GAIN), total.neg()


def read_before(x, other):
    total = x + other
    return total.neg(), quantized(rms(total) * GAIN)


def read_in_vain(x, other):
    total = x + other
    total.neg()
    return quantized(rms(total) * GAIN)


def written_after_the_sum(x, other):
    total = x + other
    other.neg_()
    return quantized(rms(total) * GAIN)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, other: quantized(rms(x + other) * GAIN), "rms_norm+residual+mxfp8"),
        (read_after, "rms_norm+residual+mxfp8 neg"),
        (read_before, "add neg rms_norm+mxfp8"),
        (read_in_vain, "add neg rms_norm+mxfp8"),
        (written_after_the_sum, "add neg_ rms_norm+mxfp8"),
        (lambda x, other: quantized(rms(x.add_(other)) * GAIN), "add_ rms_norm+mxfp8"),
    ],
)
def test_the_sum_before_a_norm_goes_into_it_unless_it_is_needed_earlier(
    function, expected, exported
):
    graph = fused_norms(function, ROWS, W[:5], exported=exported)
    assert steps_of(graph) == expected and our_calls(graph)[0].is_inference != exported


@pytest.mark.parametrize("trained", [0, 1])
def test_a_norm_whose_input_or_gain_needs_a_gradient_keeps_autograd(trained):
    arguments = [ROWS.clone(), GAIN.clone()]
    arguments[trained].requires_grad_()
    graph = fused_norms(lambda x, gain: quantized((rms(x) * gain).detach()), *arguments)
    assert not our_calls(graph)[0].is_inference


@pytest.mark.slow
@torch.no_grad()
def test_a_norm_over_a_dynamic_size_compiles():
    model = Function(
        lambda self, x: self.fc(functional.layer_norm(x, x.shape[-1:])), fc=nn.Linear(64, 5)
    )
    models.convert(model, "int8_row", activations="int8_row")
    torch.compiler.reset()
    compiled = torch.compile(model, backend=fuse_in_place, dynamic=True, fullgraph=True)
    assert sqnr(model(X), compiled(X)) > 45
