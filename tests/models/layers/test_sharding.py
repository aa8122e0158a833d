import copy

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as tf
from families import TOKENS, mixture
from helpers import sqnr
from networks import held_bytes, llama
from ranks import bytes_on_this_rank, mesh_of, on_ranks, whole
from sharded_models import (
    OPTIONS,
    assert_runs_alike,
    converted_as,
    network,
    parallel,
)
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge._compat.distributed import FSDP_TAKES_INTEGERS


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
@pytest.mark.parametrize("name", ["nvfp4", "rows", "swizzled"])
@pytest.mark.parametrize("family", MODELS)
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
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["nvfp4", "rows", "swizzled", "zero points by row"])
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
@pytest.mark.parametrize("loader", ["whole", "ddp", "tp", FSDP])
@pytest.mark.parametrize("saver", ["ddp", "tp", FSDP])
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
