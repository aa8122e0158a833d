import copy
from unittest import mock

import pytest
import torch
from helpers import python_with_peak, sqnr
from networks import Function, held_bytes, llama
from ranks import on_ranks
from small_runs import ROUTES, bars_of, routed, small_experts, stage_of, with_another_rank
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models import conversion
from dtype_bridge.models.calibration import hessians
from dtype_bridge.models.calibration.batches import call
from dtype_bridge.models.calibration.runner import Observer
from dtype_bridge.tensors.schemes import PRESETS


def correlated(*shape):
    """Every value shares a part with the others of its sample."""
    return torch.randn(shape) * 0.1 + torch.randn(shape[0], *[1] * (len(shape) - 1))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["mxfp4", db.Scheme("int4", -1)], ids=str)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(64, 24), (4000, 64)),
        (lambda: Conv1D(64, 64), (2000, 2, 64)),
        (lambda: nn.Conv1d(32, 8, 4, padding=1, padding_mode="reflect"), (500, 32, 9)),
        (lambda: nn.Conv2d(16, 8, 3, 2, 1, dilation=2, groups=2), (300, 16, 7, 7)),
        (lambda: nn.ConvTranspose2d(64, 8, 2, 2, groups=2), (300, 64, 3, 3)),
    ],
)
@torch.no_grad()
def test_gptq_brings_a_layer_closer_on_new_inputs(make, shape, scheme):
    layer, x = make(), correlated(*shape)
    plain, ours = (
        models.convert(copy.deepcopy(layer), scheme, batches=b)
        for b in (None, correlated(*shape).chunk(3))
    )
    assert held_bytes(ours) == held_bytes(plain)
    assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x)) + 6


@pytest.mark.slow
@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@torch.no_grad()
def test_gptq_helps_a_convolution_in_every_scheme(kind, scheme):
    layer, x = kind(32, 8, 2, 2), correlated(500, 32, 4)
    plain, ours = (models.convert(copy.deepcopy(layer), scheme, batches=b) for b in (None, [x]))
    assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x)) + 3


@pytest.mark.slow
def test_hessians_are_shared_and_few_are_held_at_once(monkeypatch):
    model, batches, held = llama(), list(torch.randint(96, (3, 2, 32))), []
    expected = models.convert(copy.deepcopy(model), "nvfp4", batches=batches).state_dict()
    new_round = hessians._Round
    # This has room for one block's Hessians, were none shared.
    monkeypatch.setattr(conversion, "MIN_SPARE_BYTES", 10 * 4 * 128**2)
    monkeypatch.setattr(hessians, "_Round", lambda *a: held.append(new_round(*a)) or held[-1])
    models.convert(model, "nvfp4", batches=iter(batches))
    assert [sorted(map(len, one_round.sums)) for one_round in held] == [[1, 1, 2, 3]] * 2
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_with_few_tokens_gptq_still_beats_rounding_to_nearest_on_others():
    """Undamped, it would fit chance correlations."""
    layer, x = nn.Linear(256, 64), torch.randn(4096, 256)
    plain = models.convert(copy.deepcopy(layer), "nvfp4")
    for tokens in 8, 128:
        ours = models.convert(copy.deepcopy(layer), "nvfp4", batches=[x[:tokens]])
        assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x))


@pytest.mark.slow
def test_the_experts_hessians_stay_near_their_limit():
    printed = python_with_peak("""
        import torch, transformers as tf
        from dtype_bridge import models
        from dtype_bridge.models.sources import Conversion
        nearest = Conversion.quantized  # The rounding is not the subject, and GPTQ is slow.
        Conversion.quantized = lambda *arguments: nearest(*arguments[:3])
        config = tf.Qwen3MoeConfig(
            hidden_size=512, num_hidden_layers=1, num_attention_heads=4, vocab_size=64,
            num_experts=768, moe_intermediate_size=16, num_experts_per_tok=2,
        )
        model, batches = tf.Qwen3MoeForCausalLM(config), torch.randint(64, (3, 1, 8)).unbind()
        model(batches[0])
        print(peak_bytes_of(lambda: models.convert(model, "int8_row", batches=batches)) >> 20)
    """)
    assert int(printed) < 256 + 100  # All the Hessians together take 768 MiB.


def damped(rows):
    gram = rows.T @ rows
    return gram + rows.shape[1] / max(len(rows), 1) * gram.diag().diag()


def measured(stage, alongside=(), **options):
    """Returns the name, the Hessian and the experts of each call of `use`."""
    calls = []
    layers = models.plan(stage.runner.survey.model, "int8_row", **options).layers
    hessians.each_hessian(stage, layers, lambda *given: calls.append(given), alongside)
    return calls


def hessians_of(model, batches, **options):
    return {name: hessian for name, hessian, _ in measured(stage_of(model, batches), **options)}


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_the_diagonal_is_damped_by_the_inputs_for_each_row():
    x = torch.tensor([[1.0, 2.0, 0.0], [3.0, -1.0, 2.0]])
    # X^T X has the diagonal 10, 5 and 4, which is multiplied by 1 + 3 inputs / 2 rows.
    expected = torch.tensor([[25.0, -1.0, 6.0], [-1.0, 12.5, -2.0], [6.0, -2.0, 10.0]])
    assert torch.equal(hessians_of(nn.Linear(3, 7), [x])[""], expected)
    assert hessians_of(nn.Linear(3, 7), [x[:1]])[""].diag().tolist() == [4, 16, 0]


@pytest.mark.parametrize("inputs", [5, 191, 193, 400])
@pytest.mark.parametrize("make", [lambda inputs: nn.Linear(inputs, 3), lambda n: Conv1D(3, n)])
def test_a_linear_layers_hessian_sums_the_rows_of_all_batches(make, inputs):
    x = torch.randn(3, 2, 7, inputs)
    assert_near(hessians_of(make(inputs), list(x)), {"": damped(x.flatten(0, 2))})


def test_a_hessian_leaves_out_padding_and_is_summed_in_float32_under_autocast():
    model = Function(lambda self, x, attention_mask: self.fc(x), fc=nn.Conv1d(4, 2, 1, groups=2))
    x = torch.randn(3, 4, 7)
    run = torch.autocast("cpu")(call)
    ((_, hessian, _),) = measured(stage_of(model, {"x": x, "attention_mask": None}, run=run))
    assert_near(hessian[1], damped(x[:, 2:].mT.flatten(0, 1)))

    model.fc, mask = nn.Linear(7, 2), torch.arange(12).view(3, 4) % 5
    assert_near(hessians_of(model, {"x": x, "attention_mask": mask}), {"fc": damped(x[mask > 0])})


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (nn.Conv1d, (3, 6, 17), {"kernel_size": 4, "dilation": 3, "stride": 2}),
        (nn.Conv1d, (6, 9), {"kernel_size": 3, "padding": 2, "padding_mode": "reflect"}),
        (nn.Conv2d, (2, 6, 9, 11), {"kernel_size": (2, 5), "dilation": (3, 2), "groups": 3}),
        (
            nn.Conv2d,
            (6, 7, 5),
            {"kernel_size": 3, "padding": (1, 2), "stride": (2, 3), "groups": 2},
        ),
        (nn.Conv3d, (2, 6, 4, 5, 7), {"kernel_size": (2, 3, 1), "padding": 1}),
    ],
)
@torch.no_grad()
def test_a_convolutions_rows_are_the_patches_that_an_identity_kernel_picks(kind, shape, options):
    layer, x = kind(6, 12, **options), torch.randn(shape)
    size, groups = layer.weight[0].numel(), layer.groups
    picker = kind(6, groups * size, bias=False, **options)
    picker.weight.copy_(torch.eye(size).repeat(groups, 1).view(picker.weight.shape))
    patches = picker(x).movedim(-len(layer.stride) - 1, -1).reshape(-1, groups, size)
    expected = torch.stack([damped(rows) for rows in patches.unbind(1)])
    assert_near(hessians_of(layer, [x])[""], expected.squeeze(0))


@pytest.mark.parametrize(
    ("kind", "pixels"),
    [(nn.ConvTranspose1d, [5]), (nn.ConvTranspose2d, [5, 7]), (nn.ConvTranspose3d, [3, 5, 4])],
)
def test_a_transposed_convolution_has_a_row_for_each_pixel_and_a_block_for_each_group(kind, pixels):
    x = torch.randn(2, 12, *pixels)
    in_one_group = torch.block_diag(*[torch.ones(4, 4)] * 3)
    expected = damped(x.movedim(1, -1).reshape(-1, 12)) * in_one_group
    assert_near(hessians_of(kind(12, 6, 2, groups=3), [x])[""], expected)


@pytest.mark.parametrize("width", [3, 10])
def test_a_layer_that_takes_inputs_of_another_size_has_no_hessian(width):
    class Resizing(nn.Linear):
        def forward(self, x):
            return super().forward(functional.pad(x, (0, 5 - x.shape[-1])))

    assert hessians_of(Resizing(5, 3), [torch.randn(4, width)]) == {}


def test_only_quantized_layers_that_multiply_their_inputs_have_one():
    def forward(self, tokens):
        x = self.table(tokens)
        return self.skipped(x), self.cast(x), self.head(x), self.fc(x)

    layers = {name: nn.Linear(5, 7) for name in ("skipped", "cast", "idle", "head", "fc")}
    model = Function(forward, own=nn.Embedding(7, 5), **layers, table=nn.Embedding(7, 5))
    model.table.weight = model.head.weight
    options = {"embeddings": True, "skip": "skipped", "overrides": {"cast": "bf16"}}
    assert list(hessians_of(model, [torch.arange(7)], **options)) == ["fc"]


def test_tied_layers_have_one_hessian_of_all_their_inputs():
    model = Function(lambda self, x, y: (self.a(x), self.b(x), self.b(y)), a=nn.Linear(5, 3))
    model.b = nn.Linear(5, 3)
    model.b.weight = model.a.weight
    x, y = torch.randn(2, 4, 5)
    assert_near(hessians_of(model, [(x, y)]), {"a": damped(torch.cat([x, x, y]))})


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_tensor_that_is_changed_between_two_layers_is_summed_again(is_inference):
    def forward(self, x):
        with torch.inference_mode(is_inference):
            x = x.clone()
            return self.a(x), self.b(x), self.c(x.mul_(3))

    model, x = Function(forward, **{name: nn.Linear(5, 3) for name in "abc"}), torch.randn(4, 5)
    assert_near(hessians_of(model, [x]), {"a": damped(x), "b": damped(x), "c": damped(3 * x)})


def test_a_convolution_does_not_share_the_sum_of_a_linear_layer():
    layers = {"a": nn.Linear(5, 3), "conv": nn.Conv1d(4, 3, 1), "b": nn.Linear(5, 3)}
    model = Function(lambda self, x: [layer(x) for layer in self.children()], **layers)
    x = torch.randn(4, 5)
    assert_near(hessians_of(model, [x]), {"a": damped(x), "conv": damped(x.T), "b": damped(x)})


@pytest.mark.parametrize(
    ("spare_bytes", "of_first", "of_second"),
    [
        (1e9, [(0, 5)], [(0, 5)]),
        (3 * 400, [(0, 5)], [(0, 3), (3, 5)]),
        (3 * 144, [(0, 3), (3, 5)], [(n, n + 1) for n in range(5)]),
        (3 * 144 - 1, [(0, 2), (2, 4), (4, 5)], [(n, n + 1) for n in range(5)]),
        (1, [(n, n + 1) for n in range(5)], [(n, n + 1) for n in range(5)]),
    ],
)
def test_each_expert_has_the_hessian_of_its_own_tokens(spare_bytes, of_first, of_second):
    """One expert's Hessians take 6 x 6 x 4 and 10 x 10 x 4 bytes."""
    model, x = routed(small_experts()), torch.randn(2, 11, 6)
    expected = {"experts.gate_up_proj": [], "experts.down_proj": []}
    for expert, weight in enumerate(model.experts.gate_up_proj):
        rows = x[:, expert == ROUTES].flatten(0, 1)
        gate, up = (rows @ weight.T).chunk(2, -1)
        expected["experts.gate_up_proj"].append(damped(rows))
        expected["experts.down_proj"].append(damped(functional.silu(gate) * up))
    calls = measured(stage_of(model, list(x), spare_bytes))
    assert [(experts.start, experts.stop) for *_, experts in calls] == of_first + of_second
    for name, hessian, experts in calls:
        assert_near(hessian, torch.stack(expected[name][experts]))


def test_experts_that_no_batch_reaches_have_no_hessian():
    assert hessians_of(Function(lambda self, x: x, experts=small_experts()), [torch.ones(3)]) == {}


def chain(events):
    """Three layers, with Hessians of 100 bytes. The first is called twice."""

    def forward(self, x):
        for name in "aabc":
            x = getattr(self, name)(x)
            events.append(name)
        return x

    return Function(forward, **{name: nn.Linear(5, 5) for name in "abc"})


@pytest.mark.parametrize(
    ("spare_bytes", "expected"),
    [
        (300, "!+aabc+aabc"),
        (299, "+aabc+aabc!aabaab"),
        (200, "+aabc+aabc!aabaab"),
        (199, "+aabc+aabcaaaa!aabaab"),
    ],
)
def test_later_rounds_stop_at_their_last_layer(spare_bytes, expected, monkeypatch):
    """+ is a batch that the other observer sees, and ! announces the last pass."""
    events, bars = [], bars_of(hessians, monkeypatch)
    model, batches = chain(events), list(torch.randn(2, 4, 5))
    other = Observer()
    other.before_batch = lambda batch: events.append("+")
    stage = stage_of(model, batches, spare_bytes)
    calls = measured(stage._replace(before_last_pass=lambda: events.append("!")), [other])
    assert "".join(events) == expected
    steps = 3 + 2 * {300: 1, 299: 2, 200: 2, 199: 3}[spare_bytes]
    assert bars == [(steps, steps)]
    assert_close({name: hessian for name, hessian, _ in calls}, hessians_of(model, batches))


def test_a_later_round_waits_for_every_call_of_its_layers():
    def forward(self, x):
        self.a(x), self.b(x), self.b(2 * x), self.b(3 * x)

    model, x = Function(forward, a=nn.Linear(5, 3), b=nn.Linear(5, 3)), torch.randn(4, 5)
    _, (_, hessian, _) = measured(stage_of(model, [x], spare_bytes=100))
    assert_near(hessian, damped(torch.cat([x, 2 * x, 3 * x])))


def test_a_batch_that_the_first_round_did_not_see_is_run_to_its_end():
    events, batches = [], [torch.randn(4, 5)]
    stage = stage_of(chain(events), batches, spare_bytes=200)
    measured(stage._replace(before_last_pass=lambda: batches.append(batches[0])))
    assert "".join(events) == "aabc" + "aab" + "aabc"


def test_the_batches_run_once_even_with_nothing_to_measure():
    events = []
    hessians.each_hessian(stage_of(chain(events), [torch.ones(5)]), {}, use=None)
    assert "".join(events) == "aabc"


def test_ranks_add_up_their_sums_and_rows_and_never_stop_early(monkeypatch):
    events, x = [], torch.randn(4, 5)
    model = chain(events)
    stage = stage_of(model, [x], spare_bytes=200)
    with_another_rank(stage.runner).batches.group = "two ranks with the same batch"
    monkeypatch.setattr(hessians.distributed, "all_reduce", lambda total, group: total.mul_(2))
    calls = measured(stage)
    assert "".join(events) == "aabc" * 2
    assert_near(calls[0][1], damped(torch.cat([x, model.a(x).detach()] * 2)))


@pytest.mark.slow
@on_ranks(2)
def test_two_ranks_round_as_one_process_with_all_the_batches():
    layer, batches = nn.Linear(64, 96), torch.randint(-4, 4, (2, 300, 64)).float()
    alone = models.convert(copy.deepcopy(layer), "nvfp4", batches=list(batches), across_ranks=False)
    models.convert(layer, "nvfp4", batches=[batches[torch.distributed.get_rank()]])
    assert torch.equal(layer.weight, alone.weight)


def test_layers_that_read_one_tensor_in_a_row_share_one_sum(monkeypatch):
    sums = mock.Mock(wraps=hessians._sum_of_call)
    monkeypatch.setattr(hessians, "_sum_of_call", sums)
    layers = {name: nn.Linear(5, 3) for name in "abcd"}
    model = Function(lambda self, x: (self.a(x), self.b(x), self.c(x), self.d(x + 0)), **layers)
    x = torch.randn(4, 5)
    assert_near(hessians_of(model, [x]), dict.fromkeys("abcd", damped(x)))
    assert [call.args[1].module for call in sums.call_args_list] == ["a", "d"]


def test_a_call_with_no_floating_input_adds_nothing():
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x.float())

    x = torch.randn(4, 5)
    assert_near(hessians_of(Counting(5, 3), [x.long(), x]), {"": damped(x)})
