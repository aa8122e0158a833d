import copy
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, python_with_peak, sqnr
from networks import held_bytes, llama, mlp
from torch import nn
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models import conversion
from dtype_bridge.models.calibration import hessians
from dtype_bridge.models.calibration.batches import Batches, call
from dtype_bridge.models.calibration.runner import Runner, Stage
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.schemes import PRESETS


def correlated(*shape):
    """Every value shares a part with the others of its sample."""
    return torch.randn(shape) * 0.1 + torch.randn(shape[0], *[1] * (len(shape) - 1))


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


@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@torch.no_grad()
def test_gptq_helps_a_convolution_in_every_scheme(kind, scheme):
    layer, x = kind(32, 8, 2, 2), correlated(500, 32, 4)
    plain, ours = (models.convert(copy.deepcopy(layer), scheme, batches=b) for b in (None, [x]))
    assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x)) + 3


def test_few_tokens_are_no_worse_than_rounding_to_nearest():
    layer, x = nn.Linear(256, 64), torch.randn(999, 256)
    plain, ours = (
        models.convert(copy.deepcopy(layer), "nvfp4", batches=b) for b in (None, [x[:8]])
    )
    assert sqnr(layer(x), ours(x)) > sqnr(layer(x), plain(x))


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


RANK = """
import sys, torch, networks
from dtype_bridge import models
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
torch.manual_seed(0)
model, batches = networks.mlp(), torch.randint(-4, 4, (2, 300, 64)).float()
torch.save(models.convert(model[0], "nvfp4", batches=[batches[rank]]).weight, f"{folder}/{rank}")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks_round_as_one_process_with_all_the_batches(tmp_path):
    command, support = [sys.executable, "-c", RANK], ROOT / "tests/support"
    ranks = [subprocess.Popen([*command, str(n), tmp_path], cwd=support) for n in range(2)]
    model, batches = mlp(), torch.randint(-4, 4, (2, 300, 64)).float()
    expected = models.convert(model[0], "nvfp4", batches=list(batches)).weight
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert all(torch.equal(torch.load(tmp_path / str(n)), expected) for n in range(2))


def test_a_hessian_of_few_tokens_is_damped_by_the_inputs_for_each_token():
    """Undamped, GPTQ fits chance correlations, and loses to rounding to nearest on other tokens."""
    layer, x, seen = nn.Linear(256, 64), torch.randn(4096, 256), []
    few = x[:128]
    runner = Runner(Survey(layer), Batches(layer, [few], call, across_ranks=False))
    stage = Stage("", runner, [""], spare_bytes=1e9)
    entries = models.plan(layer, "nvfp4").layers
    hessians.each_hessian(stage, entries, lambda _, hessian, __: seen.append(hessian))
    gram = few.T @ few
    torch.testing.assert_close(seen[0], gram + (256 / 128) * gram.diag().diag())

    plain = models.convert(copy.deepcopy(layer), "nvfp4")
    ours = models.convert(copy.deepcopy(layer), "nvfp4", batches=[few])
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
