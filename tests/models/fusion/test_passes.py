"""What is fused between layers changes no result beyond rounding, and no gradient."""

import contextlib
import copy
from unittest import mock

import dry_run
import pytest
import torch
from fused_models import (
    BOTH,
    IMAGES,
    SHORT_TOKENS,
    block,
    fused,
    logits,
    statically_converted,
    with_static_layers,
)
from helpers import sqnr
from networks import Function, llama
from torch import nn
from torch.nn import functional
from traced_graphs import OTHER_W, ROWS, product, quantized, scale_bits, steps_of, traced

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.fusion import passes


@pytest.mark.slow
@torch.no_grad()
def test_the_backend_has_a_name():
    torch.compiler.reset()
    model = statically_converted(block(), IMAGES)
    assert (
        sqnr(model(IMAGES), torch.compile(model, backend="dtype_bridge", fullgraph=True)(IMAGES))
        > 80
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@BOTH
@torch.no_grad()
def test_a_llama_block_is_nine_operators(exports):
    model = with_static_layers(
        Function(logits, model=llama(num_hidden_layers=1)), SHORT_TOKENS, "nvfp4", "nvfp4"
    )
    module, counts = fused(model, SHORT_TOKENS, exports)
    assert sqnr(model(SHORT_TOKENS), module(SHORT_TOKENS)) > 40
    ours = {
        name: count
        for name, count in counts.items()
        if "linear" in name or "norm" in name or "quantize" in name
    }
    assert ours == {
        "rms_norm nvfp4": 1, "linear": 4, "quantize_input": 1, "rms_norm residual nvfp4": 1,
        "gated_linear silu nvfp4": 1, "linear residual": 1,
    }  # fmt: skip


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.newest_torch
@torch.no_grad()
def test_that_block_takes_ten_launches_at_most_on_a_b200_and_is_right_there():
    plain = Function(logits, model=llama(num_hidden_layers=1, num_key_value_heads=2).bfloat16())
    model = with_static_layers(plain, SHORT_TOKENS, "nvfp4", "nvfp4")
    expected = model(SHORT_TOKENS)
    module, _ = fused(model, SHORT_TOKENS, exports=False)
    with dry_run.on("b200") as launches:
        module(SHORT_TOKENS)
        for kind in vars(launches).values():
            kind.clear()
        assert sqnr(expected, module(SHORT_TOKENS)) > 15
    assert sum(map(len, vars(launches).values())) == 9


def gated_mlp(self, x):
    normalized = functional.layer_norm(x + self.first(x), [64], self.gain)
    hidden = functional.dropout(functional.gelu(self.second(normalized)), 0.1, training=False)
    gated = functional.silu(self.third(hidden)) * self.fourth(hidden)
    return self.fifth(gated) + x


def five_layers(forward, scheme="mxfp8", activations="mxfp8"):
    names = "first", "second", "third", "fourth", "fifth"
    layers = {name: nn.Linear(64, 64, bias=name == "second") for name in names}
    model = Function(forward, **layers, gain=nn.Parameter(torch.rand(64) + 1))
    return models.convert(model, scheme, activations=activations)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("exports", "activations"), [(False, "mxfp8"), (True, "mxfp8"), (False, None)]
)
def test_no_gradient_changes(exports, activations):
    model, x = (
        five_layers(gated_mlp, activations=activations),
        torch.randn(8, 64, requires_grad=True),
    )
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


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "wants_gradient", "exports"),
    [
        *[
            (forward, True, exports)
            for forward in (relu_under_no_grad, sum_under_no_grad, product_under_no_grad)
            for exports in (False, True)
        ],
        (residual_alone_has_a_gradient, True, False),
        (written_between_layers, False, True),
        (written_before_the_sum, False, False),
        (written_before_the_sum, True, True),
        (sum_written_to_the_residual, False, False),
        (sum_read_before_the_norm, True, True),
        (sum_read_after_the_norm, True, False),
        (sum_read_after_the_norm, False, False),
        (broadcast_and_scaled_sums, False, True),
    ],
)
def test_modes_writes_and_other_readers_are_respected(forward, wants_gradient, exports):
    model, x = (
        five_layers(forward).requires_grad_(False),
        torch.randn(8, 64, requires_grad=wants_gradient),
    )
    outputs = model(x), fused(model, x, exports)[0](x)
    assert sqnr(*outputs) > 80
    if wants_gradient:
        assert sqnr(*[torch.autograd.grad(y.square().sum(), x)[0] for y in outputs]) > 80


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.inference_mode, contextlib.nullcontext])
def test_inductor_takes_the_fused_graph(mode):
    torch.compiler.reset()
    model, x = five_layers(gated_mlp, "nvfp4", "mxfp4"), torch.randn(3, 64)
    with mode():
        compiled = torch.compile(copy.deepcopy(model), backend="dtype_bridge", fullgraph=True)
        assert sqnr(model(x), compiled(x)) > 80


def test_every_pattern_is_applied_in_one_pass():
    def function(x):
        hidden = functional.silu(product(x).float()) * product(x, OTHER_W)
        total = product(hidden) + x
        return (
            quantized(total.neg()),
            quantized(torch.rms_norm(x + total, [32])),
            quantized(product(x)),
        )

    module = traced(function, ROWS)
    assert passes.fuse_in_place(module) is module
    expected = (
        "gated_linear+silu linear+residual neg quantize_input rms_norm+residual+mxfp8 linear+mxfp8"
    )
    assert steps_of(module.graph) == expected and "silu(" not in module.code


@pytest.mark.parametrize(("given", "count"), [([0.5], 1), ([0.25], 2), ([], 2)])
def test_static_scales_are_read_from_the_modules_attributes_and_from_its_arguments(given, count):
    def function(x, scale):
        return quantized(x, "int8", scale_bits(0.5)), quantized(x, "int8", scale)

    module = traced(function, ROWS, scale_bits(0.5))
    passes.fuse_in_place(module, [ROWS, *map(scale_bits, given)])
    assert steps_of(module.graph).count("quantize_input") == count


def test_the_backend_hands_the_fused_graph_and_its_settings_to_inductor():
    module = traced(lambda x: product(x).relu(), ROWS)
    with mock.patch.object(passes, "compile_with_inductor") as inductor:
        assert passes.backend(module, [ROWS], mode="max-autotune") is inductor.return_value
    assert steps_of(module.graph) == "linear+relu" and inductor.call_args.kwargs == {
        "mode": "max-autotune"
    }


def test_fuse_takes_only_an_exported_program():
    with pytest.raises(db.ArgumentError, match="torch.export.export returns, not a Linear"):
        models.fuse(nn.Linear(3, 3))


def test_fuse_returns_the_programs_module_fused():
    program = mock.Mock(
        torch.export.ExportedProgram, module=lambda: traced(lambda x: product(x).relu(), ROWS)
    )
    assert steps_of(models.fuse(program).graph) == "linear+relu"
