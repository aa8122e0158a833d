"""Converted layers under tensor parallelism, FSDP2, DDP and distributed checkpoints."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as tf
from converted_models import (
    entry,
)
from families import TOKENS, mixture
from helpers import sqnr
from networks import held_bytes, llama
from ranks import bytes_on_this_rank, mesh_of, on_ranks, whole
from sharded_models import (
    OPTIONS,
    assert_runs_alike,
    converted_as,
    cut_here,
    network,
    parallel,
    second_of_three_ranks,
)
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge._compat.distributed import FSDP_TAKES_INTEGERS
from dtype_bridge.models.layers import sharding
from dtype_bridge.models.layers.changes import RoundedWeight, record_for, side_tensors
from dtype_bridge.models.layers.rounding import rounded
from dtype_bridge.models.layers.storage import stored_weights


@pytest.mark.slow
@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize("name", OPTIONS)
@on_ranks(2)
def test_tensor_parallelism_gives_what_one_process_gives(name, converts_first):
    original, x = network(), torch.randn(2, 5, 64)
    one = converted_as(copy.deepcopy(original), name)
    model = (
        parallel(converted_as(original, name))
        if converts_first
        else converted_as(parallel(original), name)
    )
    assert_runs_alike(model, one, x)
    assert bytes_on_this_rank(model) < 0.6 * held_bytes(one)
    assert_close(
        {k: whole(t) for k, t in model.state_dict().items()}, one.state_dict(), rtol=0, atol=0
    )
    assert torch.equal(model[2].weight.full_tensor(), one[2].weight)

    models.restore(model), models.restore(one)
    assert model[2].weight.placements[0].is_shard(1)
    assert_runs_alike(model, one, x)


@pytest.mark.slow
@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize(
    ("name", "hidden", "cut_layer"),
    [("nvfp4", 48, "2"), ("rotated", 96, "2"), ("tiles of 128", 384, "0"), ("6 bits", 32, "2")],
)
@on_ranks(2)
def test_a_cut_inside_a_block_is_an_error_on_every_rank(name, hidden, cut_layer, converts_first):
    model, x = network(hidden), torch.randn(5, 64)
    plan = {cut_layer: ColwiseParallel() if cut_layer == "0" else RowwiseParallel()}
    if converts_first:
        expected = converted_as(model, name)(x)
        with pytest.raises(
            db.ArgumentError, match=f"{cut_layer} cannot be sharded.*inside a block"
        ):
            parallelize_module(model, mesh_of(tp=2), plan)
        assert torch.equal(model(x), expected)
    else:
        parallelize_module(model, mesh_of(tp=2), plan)
        with pytest.raises(
            db.ArgumentError, match=f"{cut_layer} cannot be sharded.*inside a block"
        ):
            converted_as(model, name)
        assert "Converted" not in repr(model)
    distributed.barrier()


@pytest.mark.slow
@on_ranks(2)
def test_static_scales_compile_and_calibration_is_refused_after_sharding():
    original, x = network(), torch.randn(16, 64)
    plan = models.plan(original, "nvfp4", activations="nvfp4")
    plan = models.calibrate(original, plan, [x / 2])
    one, model = models.convert(copy.deepcopy(original), plan), parallel(original)
    with pytest.raises(db.ArgumentError, match="Calibrate before you shard"):
        models.convert(model, plan, batches=[x])
    models.convert(model, plan)
    assert_runs_alike(model, one, x)
    assert_runs_alike(torch.compile(model, fullgraph=True, backend="aot_eager"), one, x)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["nvfp4", "fp8", "rotated"])
@on_ranks(2)
def test_a_checkpoint_loads_into_a_sharded_model_which_saves_it_again(name, device, tmp_path):
    one, x = converted_as(network(), name), torch.randn(5, 64)
    checkpoints.save(parallel(copy.deepcopy(one)), tmp_path / "out")
    assert_runs_alike(checkpoints.load(network(), tmp_path / "out"), one, x)
    with torch.device(device):
        model = network()
    checkpoints.load(parallel(model), tmp_path / "out")
    assert_runs_alike(model, one, x)
    assert bytes_on_this_rank(model) < 0.6 * held_bytes(one)


def phi3():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config = tf.Phi3Config(**sizes, num_attention_heads=4, vocab_size=96, pad_token_id=0)
    return tf.Phi3ForCausalLM(config).eval()


def sharded_by_transformers(model, folder, **options):
    model.save_pretrained(folder)
    distributed.barrier()
    config = DistributedConfig(tp_size=2, **options)
    return type(model).from_pretrained(folder, distributed_config=config)


def assert_same_logits(expected, actual):
    """The order of a sum moves its last bit, which can give a later input another code."""
    by_token = sorted(map(sqnr, expected.flatten(0, 1), actual.flatten(0, 1)))
    assert by_token[0] > 30 and by_token[len(by_token) // 2] > 100, by_token


EXPERTS_PLAN = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}


MODELS = {
    "llama": (lambda: llama(tied=False, attention_bias=True), {}),
    "tied": (llama, {}),
    "fused": (phi3, {}),
    "experts": (lambda: mixture("Mixtral"), {"tp_plan": EXPERTS_PLAN}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "rows"),
        ("tied", "nvfp4"),
        ("fused", "swizzled"),
        ("fused", "rows"),
        ("experts", "swizzled"),
        ("experts", "nvfp4"),
    ],
)
@on_ranks(2)
def test_transformers_tp_plan(family, name, tmp_path):
    make, options = MODELS[family]
    original = make()
    one = converted_as(copy.deepcopy(original), name)
    model = converted_as(sharded_by_transformers(original, tmp_path / "source", **options), name)
    assert bytes_on_this_rank(model) < 0.8 * held_bytes(one)
    for records_gradients in False, True:  # transformers uses DTensors only with gradients.
        with torch.set_grad_enabled(records_gradients):
            assert_same_logits(one(TOKENS).logits, model(TOKENS).logits)
    settings = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **settings), one.generate(TOKENS, **settings))
    assert model.num_parameters() == original.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "rows"])
@on_ranks(2)
def test_transformers_shards_a_converted_model_and_a_checkpoint_loads_into_its_own(name, tmp_path):
    original = llama(tied=False)
    one = converted_as(copy.deepcopy(original), name)
    expected = one(TOKENS).logits
    loaded = sharded_by_transformers(original, tmp_path / "source")
    config, _, meshes = one.prepare_distribute_model(DistributedConfig(tp_size=2))
    model = one.maybe_distribute_model(one, config, meshes)
    checkpoints.save(model, tmp_path / "out")
    checkpoints.load(loaded, tmp_path / "out")
    for each in model, loaded:
        assert isinstance(each.model.layers[0].mlp.down_proj.weight, DTensor)
        for records_gradients in False, True:
            with torch.set_grad_enabled(records_gradients):
                assert_same_logits(expected, each(TOKENS).logits)


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def fsdp(model, blocks, **options):
    for module in *blocks, model:
        fully_shard(module, mesh=mesh_of(dp=2), **options)
    return model


def trained(model, batches):
    """Takes two steps, each on the mean loss of these batches, and returns the adapters."""
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(adapters, 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        for tokens in batches:
            (model(tokens, labels=tokens).loss / len(batches)).backward()
        optimizer.step()
    return torch.cat([whole(parameter.detach()).flatten() for parameter in adapters])


@pytest.mark.slow
@pytest.mark.newest_torch
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("nvfp4", torch.bfloat16),
        ("rows", torch.float32),
        ("swizzled", torch.bfloat16),
        ("zero points by row", torch.float32),
    ],
)
@on_ranks(2)
def test_fsdp2_trains_a_lora_with_half_of_the_bytes_on_each_rank(name, dtype, tmp_path):
    scheme, activations, _ = OPTIONS[name]
    base = llama(intermediate_size=255, vocab_size=97)
    one = with_lora(models.convert(base, scheme, activations=activations, embeddings=True))
    start, whole_bytes = trained(copy.deepcopy(one), []), held_bytes(one)
    model = copy.deepcopy(one)
    fsdp(
        model,
        model.base_model.model.model.layers,
        mp_policy=MixedPrecisionPolicy(dtype, torch.float32),
    )
    assert bytes_on_this_rank(model) < 0.56 * whole_bytes

    step = trained(model, [TOKENS[distributed.get_rank()][None]]) - start
    expected_step = trained(one, TOKENS[:, None]) - start
    assert sqnr(expected_step, step) > (80 if dtype == torch.float32 else 5 if activations else 25)
    model.reshard()
    assert bytes_on_this_rank(model) < 0.56 * whole_bytes


@pytest.mark.slow
@pytest.mark.newest_torch
@on_ranks(2)
def test_under_fsdp2_a_model_is_read_and_saved_but_not_changed(tmp_path):
    one = with_lora(models.convert(llama(), "nvfp4"))
    model = copy.deepcopy(one)
    fsdp(model, model.base_model.model.model.layers)
    layer, unsharded = [
        each.base_model.model.model.layers[0].mlp.up_proj.base_layer for each in (model, one)
    ]
    assert torch.equal(layer.weight.full_tensor(), unsharded.weight)
    with pytest.raises(db.ArgumentError, match="unshard"):
        models.quantized_weight(layer)
    checkpoints.save(model, tmp_path / "out")
    assert_close(checkpoints.from_pretrained(tmp_path / "out")(TOKENS).logits, one(TOKENS).logits)
    for change in models.restore, lambda model: models.convert(model, "fp8"):
        with pytest.raises(db.ArgumentError, match="before you call fully_shard"):
            change(model)
    assert_close(model.requires_grad_(True)(TOKENS).logits, one(TOKENS).logits)


def mixed_layers():
    return nn.ModuleList(
        [
            nn.Conv2d(32, 9, 3),
            tf.pytorch_utils.Conv1D(9, 32),
            nn.MultiheadAttention(32, 2),
            mixture("Mixtral").model.layers[0].mlp.experts,
        ]
    )


@pytest.mark.slow
@pytest.mark.newest_torch
@pytest.mark.parametrize("name", ["nvfp4", "swizzled"])
@on_ranks(2)
def test_fsdp2_takes_every_kind_of_layer_in_mixed_precision(name):
    one = converted_as(mixed_layers(), name)
    model = copy.deepcopy(one)
    tokens = torch.randn(4, 32).bfloat16()
    routing = torch.tensor([[0, 1], [2, 3], [1, 3], [0, 2]]), torch.rand(4, 2).bfloat16()
    inputs = [
        [torch.randn(1, 32, 4, 4).bfloat16()],
        [tokens],
        [tokens] * 3,
        [torch.randn(4, 128).bfloat16(), *routing],
    ]
    for layer, expected, arguments in zip(model, one.bfloat16(), inputs, strict=True):
        fully_shard(layer, mesh=mesh_of(dp=2), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        assert torch.equal(layer(*arguments)[0], expected(*arguments)[0])


@pytest.mark.slow
@on_ranks(2)
def test_fsdp2_shards_a_converted_model_or_names_the_torch_that_can():
    model, x = converted_as(network(), "nvfp4"), torch.randn(5, 64)
    expected = model(x)
    if FSDP_TAKES_INTEGERS:
        fsdp(model, [])
    else:
        with pytest.raises(db.ArgumentError, match="Use torch 2.12 or later"):
            fsdp(model, [])
    assert torch.equal(model(x), expected)


@pytest.mark.slow
@on_ranks(2)
def test_ddp_trains_what_is_not_quantized():
    one, inputs = converted_as(network(), "swizzled").requires_grad_(True), torch.randn(2, 5, 64)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(one))
    for _ in range(2):  # The second pass fails if a trainable Parameter got no gradient.
        model(inputs[distributed.get_rank()]).square().sum().backward()
        for x in inputs:
            (one(x).square().sum() / 2).backward()
    assert_close(model.module[0].bias.grad, one[0].bias.grad)


WRAPPERS = {
    "whole": lambda model: model,
    "ddp": nn.parallel.DistributedDataParallel,
    "tp": parallel,
    "fsdp": lambda model: fsdp(model, [model[0]]),
}


FSDP = pytest.param("fsdp", marks=pytest.mark.newest_torch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ("ddp", "tp"),
        ("tp", "whole"),
        ("tp", "tp"),
        *[
            pytest.param(*pair, marks=pytest.mark.newest_torch)
            for pair in (("fsdp", "ddp"), ("tp", "fsdp"), ("fsdp", "tp"))
        ],
    ],
)
@on_ranks(2)
def test_a_distributed_checkpoint_is_resharded(saver, loader, tmp_path):
    for name, hidden in ("swizzled", 256), ("swizzled", 96), ("zero points by row", 64):
        folder, x = tmp_path / f"{name}{hidden}", torch.randn(5, 64)
        one, other = converted_as(network(hidden), name), converted_as(network(hidden), name)
        dcp.save(get_model_state_dict(WRAPPERS[saver](copy.deepcopy(one))), checkpoint_id=folder)
        model = WRAPPERS[loader](other)
        state = get_model_state_dict(model)
        dcp.load(state, checkpoint_id=folder)
        set_model_state_dict(model, state)
        assert_runs_alike(model, one, x)


@pytest.mark.slow
@on_ranks(2)
def test_a_distributed_checkpoint_of_another_scheme_is_refused(tmp_path):
    dcp.save(models.convert(network(), "int8_row").state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key.*float8_e4m3fn"):
        dcp.load(models.convert(network(), "fp8_row").state_dict(), checkpoint_id=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["tp", FSDP])
@on_ranks(2)
def test_a_model_that_was_converted_on_meta_is_filled_from_rank_0(wrapper):
    one, x = converted_as(network(), "swizzled"), torch.randn(5, 64)
    with torch.device("meta"):
        model = network()
    model = WRAPPERS[wrapper](converted_as(model, "swizzled")).to_empty(device="cpu")
    state = one.state_dict() if distributed.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    assert_runs_alike(model, one, x)


@pytest.fixture
def mesh():
    with second_of_three_ranks() as mesh:
        yield mesh


def grid(*sizes):
    return SimpleNamespace(size=sizes.__getitem__, ndim=len(sizes))


@pytest.mark.parametrize(
    ("unit", "size", "ranks", "placements", "expected"),
    [
        (16, 96, [3], [Shard(1)], True),
        (16, 94, [3], [Shard(1)], True),
        (16, 93, [3], [Shard(1)], False),
        (16, 97, [3], [Shard(1)], False),
        (16, 31, [2], [Shard(1)], True),
        (16, 33, [2], [Shard(1)], False),
        (2, 9, [3], [Shard(1)], False),
        (16, 97, [1], [Shard(1)], True),
        (16, 97, [3, 5, 7], [Shard(0), Shard(2), Replicate()], True),
        (16, 80, [3, 5], [Shard(0), Shard(1)], True),
        (16, 240, [3, 5], [Shard(1), Shard(1)], True),
        (16, 480, [3, 5], [Shard(1), Shard(1)], True),
        (16, 239, [3, 5], [Shard(1), Shard(1)], False),
        (16, 144, [3], [_StridedShard(1, split_factor=2)], False),
        (16, 96, [3], [_StridedShard(1, split_factor=2)], True),
        (1, 97, [3, 5], [Shard(1), Shard(1)], True),
    ],
)
def test_every_part_has_to_begin_at_a_whole_unit(unit, size, ranks, placements, expected):
    assert sharding.cuts_fall_on(unit, size, 1, grid(*ranks), placements) is expected


@pytest.mark.parametrize(
    ("fields", "axis", "unit"),
    [
        ({"scheme": "nvfp4"}, 1, 16),
        ({"scheme": "nvfp4", "in_axis": -1}, 1, 16),
        ({"scheme": db.Scheme("int4", -1), "in_axis": -1}, 1, 2),
        ({"scheme": db.Scheme("e3m2", 6)}, 1, 12),
        ({"scheme": db.Scheme("e4m3", (5, 7))}, 0, 5),
        ({"scheme": "bf16", "activations": "mxfp8"}, 1, 32),
        ({"activations": db.Scheme("e4m3", (3, 7))}, 1, 7),
        ({"scheme": db.Scheme("int8", 3), "rotate": 8}, 1, 24),
    ],
)
def test_a_cut_inside_a_block_a_byte_or_a_rotation_is_refused(fields, axis, unit, mesh):
    whole_units = sharding.sharding_for(
        entry(shape=(3 * unit, 3 * unit), **fields), mesh, [Shard(axis)]
    )
    assert whole_units.local_shape[axis] == unit
    size = 3 * unit + 3
    message = f"the {size} values of axis {axis} among 3 ranks falls inside a block of {unit}\\."
    with pytest.raises(db.ArgumentError, match=message):
        sharding.sharding_for(entry(shape=(size, size), **fields), mesh, [Shard(axis)])


@pytest.mark.parametrize(
    ("fields", "axis"),
    [
        ({"activations": "int8_row"}, 1),
        ({"scheme": "fp8", "activations": "fp8"}, 1),
        ({"scheme": "nvfp4", "activations": "mxfp8", "rotate": 32}, 0),
        ({"scheme": "nvfp4", "activations": "mxfp8", "in_axis": 0, "out_axes": (1,)}, 1),
    ],
)
def test_a_cut_that_parts_nothing_may_fall_anywhere(fields, axis, mesh):
    cut = sharding.sharding_for(entry(shape=(9, 9), **fields), mesh, [Shard(axis)])
    assert cut.local_shape[axis] == 3 and not cut.splits_tiles


def test_a_convolution_may_only_be_replicated(mesh):
    convolution = entry(shape=(6, 6, 3), type="Conv1d")
    assert sharding.sharding_for(convolution, mesh, [Replicate()]).local_shape == (6, 6, 3)
    with pytest.raises(db.ArgumentError, match="fc is a Conv1d. Only converted linear layers"):
        sharding.sharding_for(convolution, mesh, [Shard(0)])


def stored_and_cut(plan, mesh, placement):
    """Returns a whole weight, and the record and tensors that this rank has of it."""
    q = rounded(torch.randn(plan.shape), plan, None)
    weight = RoundedWeight(q, q.dtype, q.device)
    stored = replace(
        record_for(plan, weight), sharding=sharding.sharding_for(plan, mesh, [placement])
    )
    return q, stored, sharding.cut(stored, side_tensors(stored, weight) | stored.held_tensors(q))


SWIZZLED = {"scheme": "nvfp4", "activations": "nvfp4"}
STACK = {"batch_dims": 1, "out_axes": (0, 1), "in_axis": 2}
GPT2 = {"out_axes": (1,), "in_axis": 0}


@pytest.mark.parametrize(
    ("plan", "axis", "cut_axes"),  # Those of the dtype's tensor, the codes, and each kind of scale.
    [
        (entry("int8_row", (6, 9)), 0, [0, 0, 0]),
        (entry("int8_row", (6, 9)), 1, [1, 1, None]),
        (entry("int8_row", (6, 9), **GPT2), 1, [1, 0, 0]),
        (entry(db.Scheme("uint4", 2, zero_point=True), (5, 12)), 1, [1, 1, 1, 1]),
        (entry("nvfp4", (5, 96)), 1, [1, 1, 1]),
        (entry(shape=(384, 48), **SWIZZLED), 0, [0, 0, 0]),
        (entry(shape=(192, 48), **SWIZZLED), 0, [0, 0, None]),
        (entry(shape=(5, 192), **SWIZZLED), 1, [1, 1, 1]),
        (entry(shape=(130, 96), **SWIZZLED), 1, [1, 1, None]),
        (entry(shape=(96, 130), **SWIZZLED, **GPT2), 0, [0, 1, None]),
        (entry(shape=(48, 192), **SWIZZLED, **GPT2), 1, [1, 0, None]),
        (entry(shape=(6, 5, 32), **SWIZZLED, **STACK), 0, [0, 0, 0, 0]),
        (entry(shape=(2, 9, 32), **SWIZZLED, **STACK), 1, [1, 1, None, None]),
        (entry(shape=(2, 5, 192), **SWIZZLED, **STACK), 2, [2, 2, 2, None]),
        (entry(shape=(2, 5, 96), **SWIZZLED, **STACK), 2, [2, 2, None, None]),
    ],
)
def test_scales_follow_a_cut_where_they_can_and_a_rank_decodes_its_own_part(
    plan, axis, cut_axes, mesh
):
    q, stored, tensors = stored_and_cut(plan, mesh, Shard(axis))
    placements = [tensor.placements[0] for tensor in tensors.values() if tensor.dim()]
    assert [getattr(placement, "dim", None) for placement in placements] == cut_axes
    assert torch.equal(
        sharding.local_weight(stored, tensors).dequantize(), q.dequantize().chunk(3, axis)[1]
    )


def test_a_replicated_weight_is_whole_on_each_rank(mesh):
    q, stored, tensors = stored_and_cut(entry(shape=(5, 32), **SWIZZLED), mesh, Replicate())
    assert torch.equal(sharding.local_weight(stored, tensors).dequantize(), q.dequantize())


@pytest.mark.parametrize("scheme", [None, "int8_row", "bf16"])
def test_the_layout_of_a_weight_is_known_whether_or_not_it_is_converted(scheme, mesh):
    layer = models.convert(nn.Linear(9, 6), scheme) if scheme else nn.Linear(9, 6)
    assert sharding.layout_of_weight(layer, "weight") is None
    cut_here(layer, mesh, RowwiseParallel())
    assert sharding.layout_of_weight(layer, "weight") == (mesh, (Shard(1),))


def test_the_first_cut_decides_and_each_stored_tensor_is_cut_as_it_requires(mesh):
    layer = models.convert(nn.Linear(9, 6), "int8_row")
    codes = layer.stored_weight_data_int8.clone()

    def follow(name, placement):
        cut = distribute_tensor(
            getattr(layer, name).detach(), mesh, [placement], src_data_rank=None
        )
        sharding.follow_cut(layer, name, given := nn.Parameter(cut, requires_grad=False))
        return getattr(layer, name) is given

    assert follow("bias", Replicate()) and stored_weights(layer)["weight"].sharding is None
    assert follow("stored_weight_dtype", Shard(1))
    assert not follow("stored_weight_data_int8", Replicate())
    assert torch.equal(layer.stored_weight_data_int8.to_local(), codes[:, 3:6])
    assert [name for name, p in layer.requires_grad_().named_parameters() if p.requires_grad] == [
        "bias"
    ]


def test_fsdp_is_seen_by_a_mesh_axis_that_tensor_parallelism_lacks(mesh):
    _, stored, tensors = stored_and_cut(entry(), mesh, Shard(0))
    assert not sharding.is_cut_by_fsdp(stored, tensors)
    for axes, expected in ((), True), ((3, 3), False):
        other = replace(stored, sharding=stored.sharding._replace(mesh=grid(*axes)))
        assert sharding.is_cut_by_fsdp(other, tensors) is expected
    with pytest.raises(db.ArgumentError, match="FSDP holds the weight of fc in shards"):
        sharding.local_weight(replace(stored, sharding=None), tensors)
