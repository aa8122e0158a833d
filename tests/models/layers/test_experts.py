"""Stacks of experts give each token the outputs of the experts that were chosen for it."""

import copy
import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch
from families import FAMILIES, TOKENS, experts_of, mixture
from helpers import sqnr
from networks import held_bytes
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.layers import experts


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_experts_are_converted_and_routers_left(family, monkeypatch):
    model = mixture(family)
    down, plan = experts_of(model).down_proj.clone(), models.plan(model, "nvfp4")
    assert not [
        n for n, e in plan.layers.items() if e.scheme and ("router" in n or n.endswith("gate"))
    ]
    assert held_bytes(models.convert(model, plan)) == plan.nbytes
    axis = 0 if family in ("Llama4", "GptOss") else 1
    alone = torch.stack([db.quantize(w, "nvfp4", axis).dequantize() for w in down])
    assert torch.equal(experts_of(model).down_proj, alone)
    expected = models.restore(copy.deepcopy(model))(TOKENS).logits
    dequantize = db.QuantizedTensor.dequantize
    monkeypatch.setattr(
        db.QuantizedTensor, "dequantize", lambda q, *a: q.ndim < 3 and dequantize(q, *a)
    )
    assert sqnr(expected, model(TOKENS).logits) > 90


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Llama4"])
def test_converted_experts_compile_pickle_and_pass_gradients(family):
    model = models.convert(mixture(family), "fp8_row")
    experts, unquantized = experts_of(model), experts_of(models.restore(copy.deepcopy(model)))
    x = torch.randn(8, 128, requires_grad=True)
    routing = () if family == "Llama4" else (torch.rand(8, 4).argsort()[:, :2], torch.rand(8, 2))
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    results = [
        m(x, *routing)
        for m in (unquantized, experts, compiled, pickle.loads(pickle.dumps(experts)))
    ]
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in results]
    for tensors in (results, gradients):
        assert all(sqnr(tensors[0], other) > 90 for other in tensors[1:])


@pytest.mark.slow
def test_each_stack_of_experts_gets_its_own_input_range_and_hessians():
    model, batches = mixture("Qwen3Moe"), list(torch.randint(3, 96, (8, 4, 64)))
    layers = models.calibrate(model, models.plan(model, "fp8", activations="fp8"), batches).layers
    first, second = (layers[f"model.layers.0.mlp.experts.{w}_proj"] for w in ("gate_up", "down"))
    assert first.input_range[1] < second.input_range[1] and 15 < first.sqnr < 35
    options = {"plan": None, "overrides": {"experts": "mxfp4"}}
    errors = [
        models.compare(
            model, models.convert(copy.deepcopy(model), **options, batches=given), batches
        ).kl
        for given in (None, batches)
    ]
    assert errors[1] < 0.6 * errors[0]


def test_an_expert_that_no_token_chose_is_rounded_soundly():
    model = mixture("Mixtral")
    unquantized = experts_of(model).down_proj.clone()
    models.convert(model, "nvfp4", batches=[TOKENS[:1, :1]])
    assert all(
        sqnr(*pair) > 19 for pair in zip(unquantized, experts_of(model).down_proj, strict=True)
    )


def test_experts_planned_by_version_1_keep_their_one_scale(tmp_path):
    models.plan(model := mixture("GptOss"), "fp8").save(file := tmp_path / "plan.json")
    file.write_text(file.read_text().replace('"batch_dims": 1, ', ""))
    unquantized = experts_of(model).down_proj.clone()
    models.convert(model, models.Plan.load(file))
    assert_close(
        experts_of(model).down_proj, db.quantize(unquantized, "fp8").dequantize(), rtol=0, atol=0
    )


def by_loop(stacks, counts=None):
    """Multiplies each expert's rows in a plain loop. Rows after the last expert's give zeros."""

    def multiply(name, x, offsets):
        assert offsets.dtype == torch.int32
        if counts is not None:
            assert offsets.tolist() == list(itertools.accumulate(counts))
        y = torch.zeros(len(x), stacks[name].shape[1])
        for w, (start, end) in zip(stacks[name], itertools.pairwise([0, *offsets]), strict=True):
            y[start:end] = x[start:end] @ w.T
        return y

    return multiply


def gated(gate_and_up):
    gate, up = gate_and_up.chunk(2, -1)
    return gate.tanh() * up


@pytest.mark.parametrize(("has_gate", "has_norm"), [(True, False), (False, False), (True, True)])
def test_each_token_gets_the_weighted_sum_of_its_experts(has_gate, has_norm):
    first = "gate_up_proj" if has_gate else "up_proj"
    stacks = {first: torch.randn(5, 14 if has_gate else 7, 6), "down_proj": torch.randn(5, 6, 7)}
    layer = SimpleNamespace(num_experts=5, has_gate=has_gate, act_fn=torch.tanh, _apply_gate=gated)
    gains = torch.rand(5, 1) if has_norm else torch.ones(5, 1)
    if has_norm:
        layer.has_post_expert_norm = True
        layer._apply_post_expert_norm = lambda y, expert_of_row: y * gains[expert_of_row]
    x, weights = torch.randn(4, 6), torch.rand(4, 3).double()
    chosen = torch.tensor([[4, 0, 1], [1, 5, 4], [3, 1, 0], [0, 4, 1]])  # 5 is on another rank.
    expected = torch.zeros(4, 6)
    for token, place in itertools.product(range(4), range(3)):
        if (expert := chosen[token, place]) < 5:
            hidden = (gated if has_gate else torch.tanh)(stacks[first][expert] @ x[token])
            expected[token] += (
                weights[token, place] * gains[expert] * (stacks["down_proj"][expert] @ hidden)
            )
    assert_close(
        experts.run_experts(layer, by_loop(stacks, [3, 4, 0, 1, 3]), x, chosen, weights), expected
    )


@pytest.mark.parametrize(("tokens", "counts"), [(5, [4, 4, 5]), (1, [1, 0, 1]), (0, [0, 0, 0])])
def test_llama_4_multiplies_only_the_rows_that_are_not_all_zeros(tokens, counts):
    stacks = {"gate_up_proj": torch.randn(3, 14, 6), "down_proj": torch.randn(3, 6, 7)}
    layer = SimpleNamespace(num_experts=3, hidden_size=6, act_fn=torch.tanh)
    x = torch.randn(3, tokens, 6)
    x[0] = -x[0].abs()
    x[2] = x[2].abs()
    x[..., 0] = x[0, 3:4] = x[1, :1] = 0
    expected = gated(x @ stacks["gate_up_proj"].mT) @ stacks["down_proj"].mT
    assert_close(experts.run_experts(layer, by_loop(stacks, counts), x), expected.flatten(0, 1))


@pytest.mark.parametrize("in_axis", [1, 2])
def test_a_product_takes_a_stack_either_way_round_and_adds_its_bias(in_axis):
    x, w, bias = torch.randn(5, 6), torch.randn(2, 7, 6), torch.randn(2, 7)
    offsets = torch.tensor([2, 5], dtype=torch.int32)
    y = experts.product(
        SimpleNamespace(up_bias=bias), "up", in_axis, x, w if in_axis == 2 else w.mT, offsets
    )
    assert_close(y, torch.cat([x[:2] @ w[0].T + bias[0], x[2:] @ w[1].T + bias[1]]))
