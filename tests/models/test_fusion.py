"""A module's output and weight keep their meaning. Only a compiled or exported graph is fused."""

import copy

import pytest
import torch
from helpers import ROOT, sqnr
from networks import Function, batch_norm, resnet
from torch import nn
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.fusion.passes import fuse_in_place


def calibrated(original, batch, weights="int8_row", inputs="int8", **options):
    model = copy.deepcopy(original)
    plan = models.plan(model, weights, activations=inputs)
    return models.convert(model, models.calibrate(model, plan, [batch], **options))


def usual(self, x, features=False):
    y = self.conv(x)
    z = functional.relu(self.norm(y))
    return torch.cat([z, y]) if features else z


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


def block(forward=usual):
    return Function(forward, conv=nn.Conv2d(8, 8, 3, padding=1), norm=batch_norm(8))


def fused_by_compiling(model):
    """Returns the compiled model, and a list that gets the targets of its graph."""
    targets = []

    def backend(module, inputs):
        targets.extend(str(node.target) for node in fuse_in_place(module, inputs).graph.nodes)
        return module

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True), targets


X = torch.randn(16, 8, 9, 9, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    "forward", [usual, reading_the_weight, writing_through_a_view, reading_before_the_relu]
)
def test_every_reader_gets_what_it_got_from_the_original(forward):
    original = block(forward)
    model = calibrated(original, X)
    assert sqnr(original(X), model(X)) > 30
    assert sqnr(original(X), fused_by_compiling(model)[0](X)) > 30
    assert sqnr(original(X), models.fuse(torch.export.export(model, (X,)))(X)) > 30


@torch.no_grad()
def test_an_unseen_branch_and_a_later_hook_get_the_convolutions_own_output():
    original, seen = block(), []
    model = calibrated(original, X)
    assert sqnr(original(X, features=True), model(X, features=True)) > 30
    model.conv.register_forward_hook(lambda layer, args, y: seen.append(y))
    model(X)
    fused_by_compiling(model)[0](X)
    assert len(seen) == 2 and min(sqnr(original.conv(X), y) for y in seen) > 30


@pytest.mark.parametrize("compiles", [False, True])
def test_a_norm_trains_and_takes_new_state(compiles):
    original = block()
    model = calibrated(original, X)
    run = fused_by_compiling(model)[0] if compiles else model
    with torch.no_grad():
        run(X)
        original.norm = batch_norm(8).eval()
        model.norm.load_state_dict(original.norm.state_dict())
        assert sqnr(original(X), run(X)) > 30
    for mode in False, True:
        outputs = original.train(mode)(X), run.train(mode)(X)
        gains = [
            torch.autograd.grad(y.sum(), m.norm.weight)[0]
            for y, m in zip(outputs, (original, model), strict=True)
        ]
        assert sqnr(*outputs) > 30 and sqnr(*gains) > 25
    assert sqnr(original.norm.running_mean, model.norm.running_mean) > 40


@pytest.mark.parametrize(("gain", "scheme"), [(0.0, "int8_row"), (1e-3, "int8")])
def test_restoring_keeps_the_channels_whose_gain_is_small(gain, scheme):
    original = block()
    original.norm.weight.data[:4] = gain
    restored = models.restore(calibrated(original, X, scheme))
    assert sqnr(original.conv.weight[:4], restored.conv.weight[:4]) > 40


@pytest.mark.parametrize("inputs", ["int8", "uint8", "fp8"])
def test_a_mask_that_calibration_saw_as_zeros_still_masks(inputs):
    def scores(self, x, mask):
        return (self.q(x) @ self.k(x).mT + mask).softmax(-1)

    x, no_padding = torch.randn(4, 16, 32), torch.zeros(4, 1, 16)
    model = Function(scores, q=nn.Linear(32, 32), k=nn.Linear(32, 32))
    mask = no_padding.index_fill(-1, torch.arange(4, 16), -torch.inf)
    assert not calibrated(model, (x, no_padding), inputs=inputs)(x, mask)[..., 4:].any()


def count(word, targets):
    return sum(word in target for target in targets)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("weights", ["int8_row", "fp8"])
def test_graphs_have_no_norm_left_and_only_the_relus_after_adds(weights):
    original, x = resnet(), torch.randn(8, 3, 12, 12)
    original[1].weight[:2] *= torch.tensor([-1, 0])
    model = calibrated(original, x, weights, "int8" if weights == "int8_row" else "fp8")
    compiled, compiled_targets = fused_by_compiling(model)
    exported = models.fuse(torch.export.export(model, (x,)))
    assert min(sqnr(model(x), fused(x)) for fused in (compiled, exported)) > 45
    for targets in compiled_targets, [str(node.target) for node in exported.graph.nodes]:
        assert [count(word, targets) for word in ("folded", "batch_norm", "relu")] == [
            5,
            0,
            2,
        ]


@torch.no_grad()
def test_fuse_false_keeps_them_apart():
    compiled, targets = fused_by_compiling(calibrated(block(), X, fuse=False))
    compiled(X)
    assert (count("batch_norm", targets), count("relu", targets)) == (1, 1)


@pytest.mark.slow
@torch.no_grad()
def test_the_backend_has_a_name():
    torch.compiler.reset()
    model = calibrated(block(), X)
    assert sqnr(model(X), torch.compile(model, backend="dtype_bridge", fullgraph=True)(X)) > 80


def test_a_graph_that_was_fused_for_inference_refuses_to_lose_a_gradient():
    program = torch.export.export(calibrated(block(), X), (X,))
    with torch.no_grad():
        fused = models.fuse(program)
    with pytest.raises(db.ArgumentError, match="fused for inference"):
        fused(X)


def test_a_folded_model_that_version_2_pickled_is_unfolded():
    stored = torch.load(ROOT / "tests/samples/folded-v2.pt", weights_only=False)
    model, x = stored["model"], stored["x"]
    assert sqnr(stored["y"], model(x)) > 35 and sqnr(stored["first"], model[0](x)) > 35


@torch.no_grad()
@pytest.mark.parametrize("eps", [1e-5, 1e-3, 0.5])
def test_a_folded_norm_keeps_its_own_eps(eps):
    original = block()
    original.norm.eps = eps
    original.norm.running_var.mul_(1e-4)
    model = models.convert(original, "int8_row")
    fused = models.fuse(torch.export.export(model, (X,)))
    assert "aten.batch_norm" not in fused.code
    assert sqnr(model(X), fused(X)) > 100
