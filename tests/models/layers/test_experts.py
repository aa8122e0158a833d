import copy
import pickle

import pytest
import torch
from families import FAMILIES, TOKENS, experts_of, mixture
from helpers import sqnr
from networks import held_bytes
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models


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
