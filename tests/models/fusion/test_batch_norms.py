import pytest
import torch
from fused_models import IMAGES, block, count, fused_by_compiling, statically_converted, usual
from helpers import sqnr
from networks import batch_norm, resnet
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import models


def reading_the_weight(self, x):
    dilated = functional.conv2d(x, self.conv.weight, self.conv.bias, padding=2, dilation=2)
    return usual(self, x) + dilated


def writing_through_a_view(self, x):
    whole = self.conv(x)
    half = whole[:, :4]
    half += x[:, :4]
    return torch.cat([half.relu(), whole], 1)


def reading_before_the_relu(self, x):
    y = self.norm(self.conv(x))
    doubled = y * 2
    return torch.cat([y.relu_(), doubled])


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    "forward", [usual, reading_the_weight, writing_through_a_view, reading_before_the_relu]
)
def test_every_reader_gets_what_it_got_from_the_original(forward):
    original = block(forward)
    model = statically_converted(original, IMAGES)
    assert sqnr(original(IMAGES), model(IMAGES)) > 30
    assert sqnr(original(IMAGES), fused_by_compiling(model)[0](IMAGES)) > 30
    assert sqnr(original(IMAGES), models.fuse(torch.export.export(model, (IMAGES,)))(IMAGES)) > 30


@torch.no_grad()
def test_an_unseen_branch_and_a_later_hook_get_the_convolutions_own_output():
    original, seen = block(), []
    model = statically_converted(original, IMAGES)
    assert sqnr(original(IMAGES, features=True), model(IMAGES, features=True)) > 30
    model.conv.register_forward_hook(lambda layer, args, y: seen.append(y))
    model(IMAGES)
    fused_by_compiling(model)[0](IMAGES)
    assert len(seen) == 2 and min(sqnr(original.conv(IMAGES), y) for y in seen) > 30


@pytest.mark.parametrize("compiles", [False, True])
def test_a_norm_trains_and_takes_new_state(compiles):
    original = block()
    model = statically_converted(original, IMAGES)
    run = fused_by_compiling(model)[0] if compiles else model
    with torch.no_grad():
        run(IMAGES)
        original.norm = batch_norm(8).eval()
        model.norm.load_state_dict(original.norm.state_dict())
        assert sqnr(original(IMAGES), run(IMAGES)) > 30
    for mode in False, True:
        outputs = original.train(mode)(IMAGES), run.train(mode)(IMAGES)
        gains = [
            torch.autograd.grad(y.sum(), m.norm.weight)[0]
            for y, m in zip(outputs, (original, model), strict=True)
        ]
        assert sqnr(*outputs) > 30 and sqnr(*gains) > 25
    assert sqnr(original.norm.running_mean, model.norm.running_mean) > 40


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("weights", ["int8_row", "fp8"])
def test_graphs_have_no_norm_left_and_only_the_relus_after_adds(weights):
    original, x = resnet(), torch.randn(8, 3, 12, 12)
    original[1].weight[:2] *= torch.tensor([-1, 0])
    model = statically_converted(original, x, weights, "int8" if weights == "int8_row" else "fp8")
    compiled, compiled_targets = fused_by_compiling(model)
    exported = models.fuse(torch.export.export(model, (x,)))
    assert min(sqnr(model(x), fused(x)) for fused in (compiled, exported)) > 45
    for targets in compiled_targets, [str(node.target) for node in exported.graph.nodes]:
        assert [count(word, targets) for word in ("folded", "batch_norm", "relu")] == [
            5,
            0,
            2,
        ]


def test_a_graph_that_was_fused_for_inference_refuses_to_lose_a_gradient():
    program = torch.export.export(statically_converted(block(), IMAGES), (IMAGES,))
    with torch.no_grad():
        fused = models.fuse(program)
    with pytest.raises(db.ArgumentError, match="fused for inference"):
        fused(IMAGES)


@torch.no_grad()
@pytest.mark.parametrize("eps", [1e-5, 1e-3, 0.5])
def test_a_folded_norm_keeps_its_own_eps(eps):
    original = block()
    original.norm.eps = eps
    original.norm.running_var.mul_(1e-4)
    model = models.convert(original, "int8_row")
    fused = models.fuse(torch.export.export(model, (IMAGES,)))
    assert "aten.batch_norm" not in fused.code
    assert sqnr(model(IMAGES), fused(IMAGES)) > 100
