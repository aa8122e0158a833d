import copy

import pytest
import torch
from families import TOKENS
from helpers import sqnr
from networks import Function, llama
from ranks import mesh_of, on_ranks, whole
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

import dtype_bridge as db
from dtype_bridge import training
from dtype_bridge.training.recipes import PRESETS

NVFP4 = PRESETS["nvfp4"]


RECIPES = {name: recipe for name, recipe in PRESETS.items() if not recipe.stochastic} | {
    "nvfp4 to nearest": training.Recipe(NVFP4.input, NVFP4.weight, NVFP4.gradient, hadamard=16),
    "aware": training.Recipe("nvfp4", "nvfp4", None),
    "aware by rows": training.Recipe("uint8", "int8_row", None),
}


def gated(self, x):
    return self.down_proj(self.gate_proj(x).sigmoid() * self.up_proj(x))


def network(hidden=256):
    """The rows differ in size, so that the two ranks would find other scales by themselves."""
    layers = {"gate_proj": nn.Linear(64, hidden), "up_proj": nn.Linear(64, hidden)}
    layers["up_proj"].weight.data *= torch.logspace(-1, 1, hidden)[:, None]
    layers["down_proj"] = nn.Linear(hidden, 48)
    layers["down_proj"].weight.data *= torch.logspace(1, -1, hidden)
    return Function(gated, **layers)


def parallel(model, mesh):
    plan = {
        "gate_proj": ColwiseParallel(),
        "up_proj": ColwiseParallel(),
        "down_proj": RowwiseParallel(),
    }
    return parallelize_module(model, mesh, plan)


def results(model, x, dy):
    """Returns the output, and the gradients of the input and of each parameter."""
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = model(x)
    y.backward(dy)
    return [
        y.detach() + 0,
        x.grad + 0,
        *[whole(parameter.grad) for parameter in model.parameters()],
    ]


@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2)
def test_the_gradients_are_those_of_one_process(name, converts_first):
    model, x, dy = network(), torch.randn(3, 16, 64), torch.randn(3, 16, 48)
    one = training.convert(copy.deepcopy(model), RECIPES[name])
    if converts_first:
        parallel(training.convert(model, RECIPES[name]), mesh_of(tp=2))
    else:
        training.convert(parallel(model, mesh_of(tp=2)), RECIPES[name])
    assert min(map(sqnr, results(one, x, dy), results(model, x, dy))) > 100
    restored = [results(training.restore(each), x, dy) for each in (one, model)]
    assert min(map(sqnr, *restored)) > 100


@on_ranks(2)
def test_with_stochastic_rounding_they_differ_as_much_as_two_runs_of_one_process():
    one, x, dy = training.convert(network(), "nvfp4"), torch.randn(64, 64), torch.randn(64, 48)
    model = parallel(copy.deepcopy(one), mesh_of(tp=2))
    first, second, sharded = [results(each, x, dy) for each in (one, one, model)]
    assert sqnr(first[0], sharded[0]) > 100
    for expected, again, ours in zip(first, second, sharded, strict=True):
        assert sqnr(expected, ours) > min(sqnr(expected, again) - 3, 100)


@pytest.mark.parametrize(("recipe", "hidden"), [("mxfp8", 96), ("fp8_block", 128), ("nvfp4", 48)])
@on_ranks(2)
def test_a_cut_inside_a_block_is_an_error_on_every_rank(recipe, hidden):
    with pytest.raises(db.ArgumentError, match="gate_proj: .*inside a block"):
        training.convert(parallel(network(hidden), mesh_of(tp=2)), recipe)
    model = parallel(training.convert(network(hidden), recipe), mesh_of(tp=2))
    with pytest.raises(db.ArgumentError, match="inside a block"):
        model(torch.randn(4, 64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(2)
def test_fused_layers_share_their_scale_when_fsdp2_shards_each_alone(dtype):
    model, x = training.convert(network(), RECIPES["aware"]), torch.randn(16, 64).to(dtype)
    expected = copy.deepcopy(model).to(dtype)(x)
    for module in *model.children(), model:
        fully_shard(module, mesh=mesh_of(dp=2), mp_policy=MixedPrecisionPolicy(dtype))
    assert torch.equal(model(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8", "aware"])
@on_ranks(2)
def test_transformers_tp_plan(name, tmp_path):
    one = llama(tied=False, num_hidden_layers=1)
    one.save_pretrained(tmp_path)
    distributed.barrier()
    model = type(one).from_pretrained(tmp_path, distributed_config=DistributedConfig(tp_size=2))
    gradients, logits = [], []
    for each in one, model:
        training.convert(each, RECIPES[name], skip="lm_head")(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(torch.cat([whole(p.grad).flatten() for p in each.parameters()]))
        with torch.no_grad():
            logits.append(each(TOKENS).logits)
    # With scales of each rank's own, the two would differ by the quantization noise: 25 to 30 dB.
    assert sqnr(*gradients) > 50 and sqnr(*logits) > 50


@pytest.mark.slow
@on_ranks(4)
def test_fsdp2_on_top_gives_the_mean_of_each_replicas_gradients():
    mesh = mesh_of(dp=2, tp=2)
    inputs, dy = torch.randn(2, 48, 64), torch.randn(48, 48)
    for recipe in RECIPES.values():
        one = training.convert(network(), recipe)
        model = parallel(copy.deepcopy(one), mesh["tp"])
        for module in *model.children(), model:
            fully_shard(module, mesh=mesh["dp"])
        by_replica = [results(one, x, dy)[2:] for x in inputs]
        expected = [(first + second) / 2 for first, second in zip(*by_replica, strict=True)]
        ours = results(model, inputs[mesh["dp"].get_local_rank()], dy)[2:]
        assert_close(ours, expected, rtol=1e-4, atol=1e-3)
