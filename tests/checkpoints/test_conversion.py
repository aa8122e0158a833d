"""Converting from disk means what converting in memory and saving means."""

import copy
import json

import pytest
import torch
import transformers as tf
from families import mixture
from helpers import raw, sqnr
from networks import llama, mlp
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.randint(3, 90, (3, 40), generator=torch.Generator().manual_seed(0))
DATA = {"calibration": TOKENS}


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
    assert sqnr(model(TOKENS).logits, loaded(TOKENS).logits) > 100
    return checkpoints.open(folder / "disk")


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
    ("scheme", "options"),
    [
        ("nvfp4", {}),
        ("fp8", {"activations": "fp8", **DATA}),
        ("int4_group", {"smooth": True, **DATA}),
        ("mxfp4", {"skip": ["down_proj"]}),
    ],
)
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe", "Llama4", "GraniteMoe"])
def test_experts(tmp_path, family, scheme, options):
    written = assert_both_ways_agree(mixture(family), tmp_path, scheme, for_vllm=True, **options)
    of_experts = [written[name] for name in written if ".experts.1." in name]
    assert any(not isinstance(value, torch.Tensor) for value in of_experts)


def test_a_pattern_may_name_layers_as_they_are_on_disk(tmp_path):
    written = assert_both_ways_agree(mixture("Mixtral"), tmp_path, "int8_row", ["block_sparse_moe"])
    assert all(isinstance(written[name], torch.Tensor) for name in written if "moe" in name)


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


def test_transformers_loads_a_quantized_embedding(tmp_path):
    llama(tied=False).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", embeddings=True)
    theirs = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ours = checkpoints.from_pretrained(tmp_path / "out")
    assert models.quantized_weight(ours.model.embed_tokens).scheme.name == "int8_row"
    assert sqnr(ours(TOKENS).logits, theirs(TOKENS).logits) > 100


@pytest.mark.parametrize(
    ("tied", "scheme", "cause"), [(True, "int8_row", "tied"), (False, "nvfp4", "integers")]
)
def test_an_embedding_that_no_loader_takes_stays_exact(tmp_path, tied, scheme, cause):
    model = llama(tied)
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match=f"embed_tokens: written unquantized.*{cause}"):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", scheme, embeddings=True)
    written = checkpoints.open(tmp_path / "out")["model.embed_tokens.weight"]
    assert torch.equal(written, model.model.embed_tokens.weight)


@pytest.mark.parametrize("options", [{"skip": [LlamaMLP]}, {"embeddings": True}])
def test_what_needs_the_architecture_is_refused_without_it(tmp_path, options):
    save_file(llama(tied=False).state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(checkpoints.CheckpointError, match="needs the model"):
        checkpoints.convert(tmp_path / "weights.safetensors", tmp_path / "out", "fp8", **options)


def test_a_plans_compute_reaches_the_loaded_model_and_outlasts_a_skip(tmp_path):
    model, x = mlp(), torch.randn(8, 64)
    plan = models.plan(model, "int8_row", compute="bf16")
    checkpoints.save(model, tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "a", plan)
    assert torch.equal(checkpoints.load(mlp(), tmp_path / "a")(x), models.convert(model, plan)(x))
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "fp8_row", skip=["0"])
    assert torch.equal(checkpoints.load(mlp(), tmp_path / "b")[0](x), model[0](x))


def test_integers_that_fit_a_wider_type_keep_their_values_both_ways(tmp_path):
    model = models.convert(mixture("Mixtral"), "int4_group", skip=["lm_head"])
    expected = model(TOKENS).logits
    checkpoints.save(model, tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "W8A16")
    for wider in (
        checkpoints.from_pretrained(tmp_path / "out"),
        models.convert(model, "W8A16", skip="lm_head"),
    ):
        assert sqnr(expected, wider(TOKENS).logits) > 100


def test_converting_one_stack_of_experts_again_leaves_the_other_quantized():
    model = models.convert(mixture("Mixtral"), "int8_row")
    experts = model.model.layers[0].mlp.experts
    before = experts.down_proj.clone()
    models.convert(model, "mxfp4", skip=["down_proj"])
    schemes = [
        models.quantized_weight(experts, name).scheme.name for name in ("gate_up_proj", "down_proj")
    ]
    assert schemes == ["mxfp4", "int8_row"] and torch.equal(experts.down_proj, before)


def test_a_converted_models_state_dict_is_no_checkpoint(tmp_path):
    save_file(models.convert(mlp(), "fp8_row").state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(checkpoints.CheckpointError, match="converted model's state dict"):
        checkpoints.open(tmp_path)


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
