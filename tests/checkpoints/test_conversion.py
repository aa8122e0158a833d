"""convert: from one checkpoint to another, a tensor or a block at a time."""

import copy
import json
import os
import warnings
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
import transformers as tf
from checkpoint_cases import (
    PIPELINE_PARTS,
    PROMPT,
    SAMPLES,
    UP_PROJ,
    add_files,
    by_transformers,
    byte_shares,
    folder_with_a_source,
    generated_image,
    is_private,
    sharded_llama,
    source_in,
)
from families import mixture
from files import contents
from helpers import assert_same_quantized, python, raw, sqnr
from networks import held_bytes, llama, mlp, stable_diffusion
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def plain_source(tmp_path, **config):
    (folder := tmp_path / "source").mkdir()
    source_in(folder, {"fc.weight": torch.randn(3, 32), "wte.weight": torch.randn(3, 32)}, **config)
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ({"a": 1}, {"dtype": "float16"}), ({"torch_dtype": "float32"}, {"torch_dtype": "float16"}),
        ({"dtype": None, "torch_dtype": None}, {"dtype": "float16", "torch_dtype": "float16"}),
        ({"_class_name": "Own"}, {}),
    ],
)  # fmt: skip
def test_a_cast_changes_the_dtype_that_a_transformers_config_states(tmp_path, config, changes):
    assert checkpoints.convert(plain_source(tmp_path, **config), tmp_path / "out", "fp16") is None
    assert config_in(tmp_path / "out") == config | changes


def test_a_lone_file_keeps_a_models_config_and_the_largest_group_targets_linears(tmp_path):
    checkpoints.convert(
        plain_source(tmp_path, model_type="own") / "model.safetensors", tmp_path / "out", "fp8"
    )
    config = config_in(tmp_path / "out")
    block = config.pop("quantization_config")
    assert config == {"model_type": "own"} and "dequantize" not in block
    assert block["config_groups"]["group_0"]["targets"] == ["Linear"] and "wte" in block["ignore"]


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("fp8", {"skip": "fc"}, "no Linear weight left to convert.* only matrices count"),
        ("fp16", {"activations": "fp8_row"}, "no quantized inputs on a plain weight"),
        ("fp8", {"samples": 3}, "needs data"),
    ],
)
def test_a_conversion_that_cannot_be_written_is_refused(tmp_path, scheme, options, message):
    with pytest.raises(ValueError, match=message):
        checkpoints.convert(plain_source(tmp_path), tmp_path / "out", scheme, **options)


def test_an_adapter_alone_is_refused(tmp_path):
    source = plain_source(tmp_path)
    (source / "model.safetensors").rename(source / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match="is a peft adapter"):
        checkpoints.convert(source, tmp_path / "out", "fp8")


def test_several_parts_are_not_calibrated(tmp_path):
    add_files(tmp_path, "model_index.json", "unet/config.json", "unet_2/config.json")
    with pytest.raises(CheckpointError, match="is for one model"):
        checkpoints.convert(tmp_path, tmp_path / "out", "fp8", calibration=[])


def test_a_sources_kv_cache_and_its_use_for_sentences_are_carried_over(tmp_path):
    block = {"config_groups": {}, "kv_cache_scheme": {"num_bits": 8}}
    add_files(source := plain_source(tmp_path, quantization_config=block), "modules.json")
    checkpoints.convert(source, tmp_path / "out", "fp8")
    block = config_in(tmp_path / "out")["quantization_config"]
    assert (block["kv_cache_scheme"], block["dequantize"]) == ({"num_bits": 8}, True)


def stored_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: (t.dtype, t.shape, raw(t).tolist()) for name, t in tensors.items()}


def meaning_of_config(folder):
    """What compressed-tensors itself makes of the config: each module's scheme."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    block = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = tf.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = tf.AutoModelForCausalLM.from_config(config)
    rest = {
        key: block.pop(key, None) for key in ("transform_config", "dequantize", "kv_cache_scheme")
    }
    rest["status"] = block.pop("quantization_status")
    apply_quantization_config(model, QuantizationConfig.model_validate(block))
    schemes = {
        name: module.quantization_scheme.model_dump(exclude={"targets"})
        for name, module in model.named_modules()
        if hasattr(module, "quantization_scheme")
    }
    return schemes, rest


def assert_both_ways_agree(model, folder, scheme, skip=(), for_vllm=False, **options):
    """The untied head is the one default that differs."""
    model.save_pretrained(folder / "source")
    checkpoints.convert(
        folder / "source", folder / "disk", scheme, skip, for_vllm=for_vllm, **options
    )
    models.convert(model, scheme, skip=[*skip, "lm_head"], **options)
    checkpoints.save(model, folder / "memory", for_vllm=for_vllm)
    assert stored_tensors(folder / "disk") == stored_tensors(folder / "memory")
    assert meaning_of_config(folder / "disk") == meaning_of_config(folder / "memory")
    notes = [(folder / way / "dtype_bridge.json").read_text() for way in ("disk", "memory")]
    assert json.loads(notes[0]) == json.loads(notes[1])
    loaded = checkpoints.from_pretrained(folder / "disk")
    assert sqnr(model(SAMPLES).logits, loaded(SAMPLES).logits) > 100
    return checkpoints.open(folder / "disk")


DATA = {"calibration": SAMPLES}

OPTIONS = {
    "nvfp4": {"scale_rule": "search"},
    "W4A16": {},
    "fp8_block": {"activations": "fp8_group"},
    "mxfp4": {"activations": "mxfp4", "rotate": 32, "smooth": True, **DATA},
    "fp8": {"activations": "fp8", "kv_cache": "fp8", "groups": [["q_proj", "k_proj"]], **DATA},
    "int8_row": {"activations": "uint8", "smooth": True, "skip": ["v_proj"], **DATA},
    "NVFP4": {"activations": "nvfp4", "smooth": True, "share_fused": False, **DATA},
    "fp8_row": {"skip": [LlamaMLP], "compute": "bf16"},
    "mxfp8": {"overrides": {LlamaAttention: "int4_group"}},
    "int4_group": {"embeddings": True, **DATA},
}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", OPTIONS)
def test_a_dense_model(tmp_path, scheme):
    written = assert_both_ways_agree(llama(tied=False), tmp_path, scheme, **OPTIONS[scheme])
    is_static = any(name.endswith(("input_scale", "input_global_scale")) for name in written)
    assert is_static == (scheme in ("fp8", "int8_row", "NVFP4"))
    assert isinstance(written["model.embed_tokens.weight"], torch.Tensor) != (
        scheme == "int4_group"
    )
    assert isinstance(written["model.layers.0.mlp.up_proj.weight"], torch.Tensor) == (
        scheme in ("fp8_row", "mxfp4")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("Mixtral", "nvfp4", {}),
        ("Llama4", "nvfp4", {}),
        ("Qwen3Moe", "fp8", {"activations": "fp8", **DATA}),
        ("Llama4", "int4_group", {"smooth": True, **DATA}),
        ("GraniteMoe", "mxfp4", {"skip": ["down_proj"]}),
    ],
)
def test_experts(tmp_path, family, scheme, options):
    written = assert_both_ways_agree(mixture(family), tmp_path, scheme, for_vllm=True, **options)
    of_experts = [written[name] for name in written if ".experts.1." in name]
    assert any(not isinstance(value, torch.Tensor) for value in of_experts)


@pytest.mark.slow
def test_a_pattern_may_name_layers_as_they_are_on_disk(tmp_path):
    written = assert_both_ways_agree(mixture("Mixtral"), tmp_path, "int8_row", ["block_sparse_moe"])
    assert all(isinstance(written[name], torch.Tensor) for name in written if "moe" in name)


@pytest.mark.slow
def test_a_layer_that_no_sample_reaches_stays_as_it_is_both_ways(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = tf.BertConfig(
        **sizes, num_attention_heads=2, is_decoder=True, add_cross_attention=True
    )
    model = tf.BertLMHeadModel(config).eval()
    idle = "bert.encoder.layer.0.crossattention.self.query"
    original = model.get_submodule(idle).weight.clone()
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match="stay unquantized: .*crossattention.self.query"):
        report = checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", **DATA)
    with pytest.warns(UserWarning, match="stay unquantized: .*crossattention.self.query"):
        models.convert(model, "int8_row", **DATA)
    assert idle in report.unreached and type(model.get_submodule(idle)) is nn.Linear
    assert torch.equal(checkpoints.open(tmp_path / "out")[f"{idle}.weight"], original)


@pytest.mark.slow
def test_integers_that_fit_a_wider_type_keep_their_values_both_ways(tmp_path):
    model = models.convert(mixture("Mixtral"), "int4_group", skip=["lm_head"])
    expected = model(SAMPLES).logits
    checkpoints.save(model, tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "W8A16")
    for wider in (
        checkpoints.from_pretrained(tmp_path / "out"),
        models.convert(model, "W8A16", skip="lm_head"),
    ):
        assert sqnr(expected, wider(SAMPLES).logits) > 100


def test_converting_one_stack_of_experts_again_leaves_the_other_quantized():
    model = models.convert(mixture("Mixtral"), "int8_row")
    experts = model.model.layers[0].mlp.experts
    before = experts.down_proj.clone()
    models.convert(model, "mxfp4", skip=["down_proj"])
    schemes = [
        models.quantized_weight(experts, name).scheme.name for name in ("gate_up_proj", "down_proj")
    ]
    assert schemes == ["mxfp4", "int8_row"] and torch.equal(experts.down_proj, before)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Mixtral", "Llama4"])
def test_mxfp4_becomes_nvfp4_with_the_same_values(tmp_path, family):
    model = models.convert(llama() if family == "Llama" else mixture(family), "mxfp4")
    checkpoints.save(model, tmp_path / "mxfp4")
    checkpoints.convert(tmp_path / "mxfp4", tmp_path / "nvfp4", "nvfp4")
    written = checkpoints.open(tmp_path / "nvfp4")
    assert {written[name].scheme.name for name in written._quantized} == {"nvfp4"}
    assert not any(
        checkpoints.verify(tmp_path / "nvfp4").gpus.values()
    )  # q, k and v share a scale.
    in_memory = models.convert(copy.deepcopy(model), "nvfp4")
    expected = models.restore(model).state_dict()
    for restated in in_memory, checkpoints.from_pretrained(tmp_path / "nvfp4"):
        torch.testing.assert_close(models.restore(restated).state_dict(), expected, rtol=0, atol=0)


def dit():
    return diffusers.DiTTransformer2DModel(
        num_attention_heads=4,
        attention_head_dim=16,
        num_layers=1,
        sample_size=8,
        num_embeds_ada_norm=10,
    ).eval()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*written unquantized")
def test_a_diffusers_pipeline_keeps_its_configs_and_file_names(tmp_path):
    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    diffusers.DiTPipeline(model := dit(), vae, diffusers.DDIMScheduler()).save_pretrained(
        tmp_path / "a"
    )
    with pytest.warns(UserWarning, match="own loader cannot read"):
        checkpoints.convert(tmp_path / "a", tmp_path / "b", "int8_row")
        checkpoints.save(models.convert(dit(), "int8_row"), tmp_path / "saved")
    checkpoints.convert(tmp_path / "b", tmp_path / "c", "float32")
    inputs = torch.randn(1, 4, 8, 8), torch.tensor([3]), torch.tensor([1])
    ours = checkpoints.from_pretrained(tmp_path / "b").transformer
    theirs = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "c").transformer
    assert held_bytes(ours) < 0.65 * held_bytes(model)  # DiT lists its norms' layers to be kept.
    assert 30 < sqnr(model(*inputs).sample, ours(*inputs).sample) < 80
    assert_close(theirs(*inputs).sample, ours(*inputs).sample, rtol=1e-4, atol=1e-4)
    assert checkpoints.from_pretrained(tmp_path / "saved").config.num_layers == 1
    assert (tmp_path / "saved/diffusion_pytorch_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "parts"), [(None, None), ("fp16", PIPELINE_PARTS)])
def test_a_folder_is_converted_as_the_pipeline_in_memory_is(tmp_path, variant, parts):
    original = stable_diffusion().to(torch.float16)
    original.save_pretrained(tmp_path / "source", variant=variant)
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "fp8_row", parts=parts)
    loaded = checkpoints.from_pretrained(tmp_path / "out", dtype="float32")
    original.to(torch.float32)
    converted = models.convert(copy.deepcopy(original), "fp8_row", parts=parts)
    assert byte_shares(loaded, original) == byte_shares(converted, original)
    assert sqnr(generated_image(converted), generated_image(loaded)) > 80


@pytest.fixture
def in_a_folder_with_a_source(tmp_path):
    with folder_with_a_source(tmp_path):
        yield


@pytest.mark.usefixtures("in_a_folder_with_a_source")
@pytest.mark.parametrize("target", ["fp8_row", "bf16"])
def test_nothing_but_a_tokenizer_comes_with_a_lone_file(target):
    save_file(mlp().state_dict(), "net.safetensors")
    add_files(
        ".", "hf_token.txt", "token.json", "db_config.json", "invoice_template.docx", "vocab.txt"
    )
    add_files(".", "config.json", text='{"password": "secret"}')
    checkpoints.convert("net.safetensors", "out", target)
    written = contents(Path("out"))
    assert sorted(written) == ["config.json", "dtype_bridge.json", "model.safetensors", "vocab.txt"]
    assert b"secret" not in written["config.json"]


@pytest.mark.usefixtures("in_a_folder_with_a_source")
def test_what_was_private_stays_private():
    add_files("source", "tokenizer.json", "merges.txt")
    for name in "model.safetensors", "tokenizer.json", "config.json":
        os.chmod(f"source/{name}", 0o700)
    checkpoints.convert("source", "out", "fp8_row", shard_bytes=5000)
    assert all(map(is_private, ["out/tokenizer.json", "out/config.json"]))
    assert not is_private("out/merges.txt")
    checkpoints.save(mlp(), "out", overwrite=True, shard_bytes=9000)
    shards = list(Path("out").glob("*.safetensors"))
    assert len(shards) > 1 and all(map(is_private, shards))


@pytest.mark.usefixtures("in_a_folder_with_a_source")
def test_the_files_of_a_private_folder_stay_private_in_one_that_is_not():
    add_files("source", "tokenizer.json")
    os.chmod("source", 0o700), os.mkdir("out")
    checkpoints.convert("source", "out", "fp8_row")
    assert all(map(is_private, Path("out").iterdir()))


@pytest.mark.usefixtures("in_a_folder_with_a_source")
def test_a_private_plan_stays_private():
    Path("plan.json").touch(0o600)
    models.plan(mlp(), "fp8").save("plan.json")
    assert is_private("plan.json")


@pytest.mark.usefixtures("in_a_folder_with_a_source")
@pytest.mark.slow
def test_ranks_with_different_sources_write_nothing():
    checkpoints.save(mlp(), "source1")
    printed = python(f"""
        import os, torch
        from dtype_bridge import checkpoints
        os.chdir({os.getcwd()!r})
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(os.fork() == 0)
        store = "file://" + os.path.abspath("store")
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        try:
            checkpoints.convert(["source", "source1"][rank], "out", "fp8_row", shard_bytes=5000)
        except checkpoints.CheckpointError as error:
            print(error, flush=True)
        os._exit(0) if rank else os.wait()
    """)
    assert printed.count("across_ranks=False") == 2 and not Path("out").exists()


@pytest.mark.usefixtures("in_a_folder_with_a_source")
def test_both_denoisers_of_a_pipeline_are_converted():
    add_files("pipeline", "model_index.json", "scheduler/scheduler_config.json")
    for name in "transformer", "transformer_2":
        checkpoints.save(mlp(), f"pipeline/{name}")
    with warnings.catch_warnings(action="error"):
        checkpoints.convert("pipeline", "out", "fp8_row")
    assert all(
        checkpoints.open(f"out/{name}")._quantized for name in ("transformer", "transformer_2")
    )
    assert json.loads(Path("out/scheduler/scheduler_config.json").read_text()) == {}


@pytest.fixture
def source(tmp_path):
    return sharded_llama(tmp_path / "source")


@pytest.mark.slow
def test_convert_goes_between_schemes_and_back(source, tmp_path):
    before, groups = contents(source), [["gate_proj", "up_proj"]]
    first, second, third = (tmp_path / name for name in "abc")
    checkpoints.convert(source, first, "nvfp4", ["layers.0"], "search", groups=groups)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    models.convert(model, "nvfp4", skip=["layers.0"], scale_rule="search", groups=groups)
    q = checkpoints.open(first)[f"{UP_PROJ}.weight"]
    assert_same_quantized(q, models.quantized_weight(model.get_submodule(UP_PROJ)))
    assert sqnr(model(PROMPT).logits, by_transformers(first)(PROMPT).logits) > 35
    checkpoints.convert(first, second, "mxfp8", skip="down_proj")
    schemes = {
        k: str(v.scheme) for k, v in checkpoints.open(second).items() if hasattr(v, "scheme")
    }
    assert sorted(schemes.values()) == ["mxfp8"] * 6 + ["nvfp4"]
    checkpoints.convert(second, third, "bf16")
    unquantized = (
        transformers.AutoModelForCausalLM.from_pretrained(third).get_submodule(UP_PROJ).weight
    )
    assert torch.equal(unquantized, db.quantize(q.dequantize("f32"), "mxfp8").dequantize("bf16"))
    assert json.loads((third / "config.json").read_text()) == json.loads(before["config.json"])
    assert (third / "tokenizer.json").read_text() == "{}"
    assert contents(source) == before


def test_a_destination_is_replaced_only_when_asked(source, tmp_path):
    checkpoints.convert(source, out := tmp_path / "out", "fp8", shard_bytes=100_000)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(checkpoints.CheckpointError, match="overwrite=True"):
        checkpoints.convert(source, out, "int8")
    for inside in (source, source / "sub", tmp_path):
        with pytest.raises(checkpoints.CheckpointError, match="overlaps the source"):
            checkpoints.convert(source, inside, "int8", overwrite=True)
    checkpoints.convert(source, out, "int8", overwrite=True)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"


def test_weights_in_a_subfolder_are_carried_along(source, tmp_path):
    checkpoints.save(mlp(), source / "2_Dense")
    checkpoints.convert(source, tmp_path / "out", "fp8")
    assert contents(tmp_path / "out/2_Dense") == contents(source / "2_Dense")
