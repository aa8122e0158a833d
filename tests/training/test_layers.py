import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from families import TOKENS
from helpers import sqnr
from networks import Function, llama
from ranks import mesh_of, on_ranks, whole
from small_runs import linears
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.testing import assert_close
from transformers.distributed import DistributedConfig
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import training
from dtype_bridge.models.layers.sharded_products import CutMatrix
from dtype_bridge.models.subclasses import RECIPE_SETTINGS
from dtype_bridge.training import layers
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "converts_first"), [*zip(RECIPES, itertools.cycle([True, False])), ("aware", True)]
)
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


@pytest.mark.slow
@on_ranks(2)
def test_with_stochastic_rounding_they_differ_as_much_as_two_runs_of_one_process():
    one, x, dy = training.convert(network(), "nvfp4"), torch.randn(64, 64), torch.randn(64, 48)
    model = parallel(copy.deepcopy(one), mesh_of(tp=2))
    first, second, sharded = [results(each, x, dy) for each in (one, one, model)]
    assert sqnr(first[0], sharded[0]) > 100
    for expected, again, ours in zip(first, second, sharded, strict=True):
        assert sqnr(expected, ours) > min(sqnr(expected, again) - 3, 100)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "hidden"), [("mxfp8", 96), ("fp8_block", 128), ("nvfp4", 48)])
@on_ranks(2)
def test_a_cut_inside_a_block_is_an_error_on_every_rank(recipe, hidden):
    with pytest.raises(db.ArgumentError, match="gate_proj: .*inside a block"):
        training.convert(parallel(network(hidden), mesh_of(tp=2)), recipe)
    model = parallel(training.convert(network(hidden), recipe), mesh_of(tp=2))
    with pytest.raises(db.ArgumentError, match="inside a block"):
        model(torch.randn(4, 64))


@pytest.mark.slow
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


MESH = SimpleNamespace(size=lambda dimension=None: 2)
TALL = db.Scheme("e4m3", (24, 5))


@pytest.mark.parametrize(
    ("recipe", "rotate", "of_outputs", "of_inputs"),
    [
        (PRESETS["fp8_row"], None, 1, 1),
        (PRESETS["fp8"], 2, 1, 2),
        (training.Recipe("nvfp4", "fp8", "mxfp8"), None, 32, 16),
        (training.Recipe("fp8", db.Scheme("int8", 3), db.Scheme("int8", 7)), 8, 21, 24),
        (training.Recipe("nvfp4", TALL, None), None, 24, 240),
        (training.Recipe(None, "mxfp8", None), None, 1, 32),
    ],
)
@pytest.mark.parametrize("in_axis", [0, 1])
def test_a_cut_has_to_fall_between_the_blocks_of_every_operand(
    in_axis, recipe, rotate, of_outputs, of_inputs
):
    def check(axis, part):
        shape = [2 * part if each == axis else 7 for each in range(2)]
        layers.check_cut(CutMatrix(MESH, [Shard(axis)], shape, in_axis), recipe, rotate)

    for axis, unit in (1 - in_axis, of_outputs), (in_axis, of_inputs):
        check(axis, unit)
        if unit > 1:
            with pytest.raises(
                db.ArgumentError, match=f"axis {axis} among 2 ranks .* block of {unit}. "
            ):
                check(axis, unit + 1)


@pytest.mark.parametrize(("is_transposed", "in_axis"), [(False, 1), (True, 0)])
def test_a_cut_is_read_from_a_sharded_weight(is_transposed, in_axis, monkeypatch):
    assert layers.cut_of(nn.Linear(3, 3), is_transposed) is None
    monkeypatch.setattr(layers, "is_dtensor", lambda weight: True)
    layer = SimpleNamespace(
        weight=SimpleNamespace(device_mesh=MESH, placements="cuts", shape=(4, 6))
    )
    assert layers.cut_of(layer, is_transposed) == (MESH, "cuts", (4, 6), in_axis)


@pytest.mark.parametrize("make", [lambda: nn.Linear(32, 7), lambda: Conv1D(7, 32)])
def test_a_layer_is_the_recipes_linear_of_its_own_parameters(make):
    layer, x = training.convert(make(), "mxfp8"), torch.randn(5, 32)
    w = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    assert torch.equal(layers.weight_of(layer), w)
    for y in layer(x), layer(input=x):
        assert torch.equal(y, training.linear(x, w, layer.bias, "mxfp8"))
    assert layer.extra_repr().endswith("recipe=mxfp8")
    for arguments in (), (x, x):
        with pytest.raises(TypeError, match="positional argument"):
            layer(*arguments)


def test_without_its_settings_a_layer_is_ordinary():
    layer, x = training.convert(nn.Linear(32, 7), "mxfp8"), torch.randn(5, 32)
    del vars(layer)[RECIPE_SETTINGS]
    assert torch.equal(layer(x), functional.linear(x, layer.weight, layer.bias))
    assert layer.extra_repr() == nn.Linear(32, 7).extra_repr() and layers.settings_of(layer) is None


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_a_nested_input_gives_each_parts_output():
    layer, parts = training.convert(nn.Linear(32, 7), "mxfp8"), torch.randn(8, 32).split(5)
    assert_close(layer(torch.nested.nested_tensor(list(parts))).unbind(), list(map(layer, parts)))


def test_a_layer_is_given_its_siblings_weights_even_if_they_are_offloaded(monkeypatch):
    model = training.convert(linears("q_proj", "k_proj", "v_proj"), RECIPES["aware"])
    offloaded = SimpleNamespace(read={"weight": "read back"}.get)
    monkeypatch.setattr(layers.offloading, "offload_place_of", {model.v_proj: offloaded}.get)
    monkeypatch.setattr(layers, "multiply", lambda *arguments: arguments[5])
    first, second = model.k_proj(torch.ones(32))
    assert first is model.q_proj.weight and second == "read back"


@pytest.mark.parametrize(
    ("in_axis", "cut_axis", "expected"), [(1, 0, 0), (1, 1, 1), (0, 0, 1), (0, 1, 0)]
)
def test_a_remembered_cut_is_given_in_the_axes_of_out_by_in(
    in_axis, cut_axis, expected, monkeypatch
):
    layer = training.convert(nn.Linear(32, 32), "fp8")
    cut = CutMatrix(MESH, [Shard(cut_axis)], (64, 64), in_axis)
    vars(layer)[RECIPE_SETTINGS] = layers.settings_of(layer)._replace(cut=cut)
    monkeypatch.setattr(layers, "multiply", lambda *arguments: arguments[6])
    assert layer(torch.ones(32)) == (MESH, (expected,))
