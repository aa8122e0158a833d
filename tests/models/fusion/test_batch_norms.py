"""A frozen batch norm is folded into a convolution, and every reader still gets its values."""

import pytest
import torch
from fused_models import IMAGES, block, count, fused_by_compiling, statically_converted, usual
from helpers import sqnr
from networks import batch_norm, resnet
from torch.nn import functional
from torch.testing import assert_close
from traced_graphs import (
    KERNEL,
    PICTURES,
    called,
    convolved,
    rewritten,
    scale_bits,
    steps_of,
    traced,
)

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.fusion import batch_norms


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


@pytest.mark.slow
@torch.no_grad()
def test_an_unseen_branch_and_a_later_hook_get_the_convolutions_own_output():
    original, seen = block(), []
    model = statically_converted(original, IMAGES)
    assert sqnr(original(IMAGES, features=True), model(IMAGES, features=True)) > 30
    model.conv.register_forward_hook(lambda layer, args, y: seen.append(y))
    model(IMAGES)
    fused_by_compiling(model)[0](IMAGES)
    assert len(seen) == 2 and min(sqnr(original.conv(IMAGES), y) for y in seen) > 30


@pytest.mark.slow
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


MEAN, VARIANCE, GAIN, SHIFT, BIAS = (
    torch.rand(5, 6, generator=torch.Generator().manual_seed(0)) + 0.5
)
BY_CHANNEL = db.quantize(KERNEL, "int8_row", (1, 2, 3))


def normalized(y, gain=GAIN, **options):
    return functional.batch_norm(y, MEAN.clone(), VARIANCE.clone(), gain, SHIFT, **options)


def is_folded(function, *arguments, **options):
    graph = rewritten(batch_norms.rewrite, function, *arguments or [PICTURES], **options)
    return "batch_norm" not in steps_of(graph)


@pytest.mark.parametrize("bias", [None, BIAS])
@pytest.mark.parametrize(
    "norm",
    [
        lambda y: normalized(y, eps=0.3),
        lambda y: called(functional.batch_norm, y, y, MEAN, VARIANCE * 1e-4),
        lambda y: called(functional.batch_norm, y, y, MEAN, VARIANCE, GAIN, None, False, 0.1, 0.3),
        lambda y: torch.batch_norm(y, None, SHIFT, MEAN, VARIANCE, False, 0.1, 0.3, False),
        lambda y: torch.ops.aten.batch_norm.default(
            y, GAIN, SHIFT, MEAN, VARIANCE, False, 0.1, 0.3, False
        ),
    ],
)
def test_each_spelling_of_a_norm_is_folded(norm, bias):
    assert is_folded(lambda x: norm(convolved(x, BY_CHANNEL, bias)))


@pytest.mark.parametrize(
    ("w", "expected"),
    [
        (db.quantize(KERNEL, "fp8"), True),
        (db.quantize(KERNEL, db.Scheme("int4", -1), (1, 2, 3)), True),
        (db.quantize(KERNEL, db.Scheme("int4")), False),
        (db.quantize(KERNEL, "uint8"), False),
        (db.quantize(KERNEL, db.Scheme("e4m3", (), "e8m0")), False),
        (db.quantize(KERNEL, "int8", batch_dims=1), False),
        (db.quantize(KERNEL, "int8_row", 1), False),
        (db.quantize(KERNEL, "int8_row", (2, 3)), False),
        (db.quantize(KERNEL, db.Scheme("int8", 2), 1), False),
        (KERNEL, False),
    ],
    ids=lambda value: "",
)
def test_only_float32_scales_that_span_whole_channels_take_the_gain(w, expected):
    assert is_folded(lambda x: normalized(convolved(x, w))) == expected


def read_twice(x):
    y = convolved(x, BY_CHANNEL)
    return normalized(y) + y


def written_between(x):
    y = convolved(x, BY_CHANNEL)
    x.neg_()
    return normalized(y)


@pytest.mark.parametrize(
    "function",
    [
        read_twice,
        written_between,
        lambda x: normalized(convolved(x, BY_CHANNEL), training=True),
        lambda x: normalized(convolved(x, BY_CHANNEL).neg()),
        lambda x: normalized(convolved(x, BY_CHANNEL, activation="relu")),
        lambda x: functional.batch_norm(convolved(x[0], BY_CHANNEL), MEAN[:5], VARIANCE[:5]),
    ],
)
def test_a_norm_that_trains_or_does_not_alone_follow_a_batch_stays(function):
    assert not is_folded(function)


def test_a_norm_that_stays_does_not_hide_a_later_one():
    def function(x):
        return (
            convolved(x).neg(),
            convolved(x, BY_CHANNEL).neg(),
            normalized(convolved(x, BY_CHANNEL)),
        )

    assert is_folded(function)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(("trains", "records"), [(True, True), (True, False), (False, True)])
def test_a_norm_whose_gain_gets_a_gradient_stays(trains, records, exported):
    gain = GAIN.clone().requires_grad_(trains)
    module = traced(
        lambda x, gain: normalized(convolved(x, BY_CHANNEL), gain),
        PICTURES,
        gain,
        exported=exported,
    )
    if not (records or exported):  # Dynamo notes on each node whether gradients were on there.
        (*_, norm, _) = module.graph.nodes
        norm.meta["example_value"] = norm.meta["example_value"].detach()
    with torch.set_grad_enabled(records or not exported):
        batch_norms.rewrite(module.graph)
    assert ("batch_norm" in steps_of(module.graph)) == (trains and records)


def test_a_folded_norm_refuses_to_lose_a_gradient():
    arguments = (
        [MEAN, VARIANCE, GAIN, SHIFT.clone().requires_grad_(), 0.5],
        scale_bits(2.0),
        None,
        3,
    )
    with pytest.raises(db.ArgumentError, match="fused for inference"):
        batch_norms.folded(*arguments)
    with torch.no_grad():
        assert_close(
            batch_norms.folded(*arguments)[0], (2 * GAIN / (VARIANCE + 0.5).sqrt()).view(6, 1, 1)
        )
