"""vLLM's own loader reads what we write. .ci/vllm installs it and runs these."""

import warnings

import pytest
import torch
import transformers as tf
import vllm_on_cpu
from vllm_on_cpu import matrix_of

import dtype_bridge as db
from dtype_bridge import checkpoints, models

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gemma4_text": {
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 128,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 64,
    },
}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
WEIGHTS = "fp8", "fp8_row", "fp8_block", "int8_row", "int4_group", "mxfp8", "mxfp4", "nvfp4"
DYNAMIC = [
    *[(weights, None) for weights in WEIGHTS],
    *[(both, both) for both in ("fp8", "fp8_row", "int8_row", "mxfp8", "mxfp4")],
    ("fp8_block", "fp8_group"),
    ("fp8_row", "fp8"),
    ("fp8", "fp8_row"),
    ("int4_group", "int8_row"),
]
STATIC = [("fp8", "fp8"), ("int8_row", "int8"), ("int8_row", "uint8"), ("nvfp4", "nvfp4")]
TOKENS = [torch.arange(64)[None]]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    with vllm_on_cpu.without_gpu_kernels(tmp_path_factory.mktemp("group") / "store") as function:
        yield function


def tiny(family):
    config = tf.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = tf.AutoModelForCausalLM.from_config(config).bfloat16().eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.05)
    return model


def assert_equal_values(actual, expected, layer):
    """vLLM rounds the scales of packed integers to the model's dtype."""
    scales = [value for name, value in layer.named_parameters() if name.endswith("weight_scale")]
    are_rounded = any(scale.dtype == torch.bfloat16 for scale in scales)
    torch.testing.assert_close(actual, expected, atol=0, rtol=2**-8 if are_rounded else 1e-6)


def assert_same_weights(theirs, folder):
    ours = models.restore(checkpoints.from_pretrained(folder, dtype=torch.float32)).state_dict()
    compared = 0
    for path, layer in theirs.named_modules():
        parent, _, leaf = path.replace("block_sparse_moe", "mlp").rpartition(".")
        names = [f"{parent}.{part}.weight" for part in FUSED.get(leaf, [leaf])]
        if hasattr(layer, "input_size") and names[0] in ours:
            expected = torch.cat([ours[name] for name in names])
            assert_equal_values(matrix_of(layer, expected.shape), expected, layer)
            compared += 1
        elif leaf == "routed_experts":
            for prefix, stack in ("w13_", "gate_up_proj"), ("w2_", "down_proj"):
                stacked = next(value for name, value in ours.items() if name.endswith(stack))
                for expert, expected in enumerate(stacked):
                    actual = matrix_of(layer, expected.shape, prefix, expert)
                    assert_equal_values(actual, expected, layer)
            compared += 1
    assert compared >= 3


def assert_loads_unless_warned(load, write, folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        write()
    is_warned = any(str(w.message).startswith("vLLM 0.36 does not load") for w in caught)
    findings = checkpoints.verify(folder)
    assert (findings.status == "wrong") == is_warned, findings.cause
    if is_warned:
        with pytest.raises((ValueError, AttributeError, AssertionError, RuntimeError, IndexError)):
            load(folder)
    else:
        assert_same_weights(load(folder), folder)


@pytest.mark.parametrize(("weights", "inputs"), DYNAMIC)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_what_convert_writes(load, tmp_path, family, weights, inputs):
    tiny(family).save_pretrained(tmp_path / "source")

    def write():
        checkpoints.convert(tmp_path / "source", tmp_path / "out", weights, activations=inputs)

    assert_loads_unless_warned(load, write, tmp_path / "out")


@pytest.mark.parametrize(("weights", "inputs"), STATIC)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_what_save_writes_after_calibration(load, tmp_path, family, weights, inputs):
    model = tiny(family)
    plan = models.plan(model, weights, activations=inputs, skip=["lm_head"])
    models.convert(model, models.calibrate(model, plan, TOKENS, operators=False))
    assert_loads_unless_warned(load, lambda: checkpoints.save(model, tmp_path), tmp_path)


def test_what_fit_chooses_by_default(load, tmp_path):
    model = tiny("mixtral")
    widest = 1.1 * models.plan(model, "fp8_row", skip=["lm_head"]).nbytes
    plan = models.fit(model, TOKENS, widest, skip=["lm_head"])
    assert db.Scheme("int8", 128) in {entry.scheme for entry in plan.layers.values()}
    checkpoints.save(models.convert(model, plan), tmp_path)
    assert_same_weights(load(tmp_path), tmp_path)


@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_experts_that_stay_unquantized(load, tmp_path, family, scheme):
    tiny(family).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", scheme, skip=["experts"])
    experts = [p for name, p in load(tmp_path / "out").named_parameters() if "experts" in name]
    assert experts and all(parameter.dtype == torch.bfloat16 for parameter in experts)


@pytest.mark.parametrize("scheme", ["int8_row", "nvfp4"])
@pytest.mark.parametrize("family", ["granitemoe", "gemma4_text"])
def test_experts_that_only_vllm_loads_quantized(load, tmp_path, family, scheme):
    (model := tiny(family)).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "converted", scheme, for_vllm=True)
    models.convert(model, scheme, skip=["lm_head", "router"])
    checkpoints.save(model, tmp_path / "saved", for_vllm=True)
    for folder in tmp_path / "converted", tmp_path / "saved":
        assert any(".experts.3." in name for name in checkpoints.open(folder)._quantized)
        assert_same_weights(load(folder), folder)
        assert checkpoints.verify(folder).status == "unknown"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_smoothed_checkpoint_with_kv_cache_scales(load, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "source")
    options = {"activations": "nvfp4", "smooth": True, "kv_cache": "fp8", "calibration": TOKENS}
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "nvfp4", **options)
    theirs, written = load(tmp_path / "out"), checkpoints.open(tmp_path / "out")
    assert_same_weights(theirs, tmp_path / "out")
    for name in "k_scale", "v_scale":
        scale = getattr(theirs.model.layers[0].self_attn.attn, name)
        assert float(scale) == pytest.approx(float(written[f"model.layers.0.self_attn.{name}"]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_rotated_checkpoint(load, tmp_path):
    (original := tiny("llama")).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", rotate=32)
    theirs, x = load(tmp_path / "out").model.layers[0], torch.randn(5, 128).bfloat16()
    for parent, leaf in ("self_attn", "qkv_proj"), ("mlp", "gate_up_proj"), ("mlp", "down_proj"):
        siblings = original.model.layers[0].get_submodule(parent)
        w = torch.cat([getattr(siblings, part).weight for part in FUSED.get(leaf, [leaf])]).float()
        layer = theirs.get_submodule(f"{parent}.{leaf}")
        transform = layer.quant_method.input_transform
        transform.process_weights_after_loading()
        y = transform(x).float() @ matrix_of(layer, w.shape).T
        assert (y - x.float() @ w.T).norm() < 0.03 * y.norm()


@pytest.mark.parametrize("scheme", ["int8_row", "int4_group"])
def test_a_quantized_embedding_is_read_or_refused(load, tmp_path, scheme):
    for family in "llama", "mixtral":
        tiny(family).save_pretrained(tmp_path / family)
        with pytest.warns(UserWarning, match="embedding in some families"):
            checkpoints.convert(
                tmp_path / family, tmp_path / f"{family}-out", scheme, embeddings=True
            )
    expected = checkpoints.open(tmp_path / "llama-out")["model.embed_tokens.weight"].dequantize(
        torch.float32
    )
    embedding = load(tmp_path / "llama-out").model.embed_tokens
    assert_equal_values(matrix_of(embedding, expected.shape), expected, embedding)
    with pytest.raises((KeyError, ValueError)):
        load(tmp_path / "mixtral-out")


@pytest.mark.parametrize("scheme", ["fp8_row", "int4_group", "nvfp4", "W8A8"])
def test_gpt2s_conv1d_layers(load, tmp_path, scheme):
    config = tf.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=256, n_positions=64)
    tf.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match="makes it raise"):
        checkpoints.convert(tmp_path / "source", tmp_path / "out", scheme)
    theirs, written = load(tmp_path / "out"), checkpoints.open(tmp_path / "out")
    assert len(written._quantized) == 4
    for name in written._quantized:
        expected, layer = (
            written[name].dequantize(torch.float32).T,
            theirs.get_submodule(name.removesuffix(".weight")),
        )
        assert_equal_values(matrix_of(layer, expected.shape), expected, layer)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_rotated_model_with_biases_loads_by_default(load, tmp_path):
    config = tf.Qwen2Config(**SIZES)
    tf.Qwen2ForCausalLM(config).bfloat16().save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", rotate=32)
    assert not any(checkpoints.verify(tmp_path / "out").gpus.values())
    assert load(tmp_path / "out").model.layers[0].mlp.down_proj.quant_method.input_transform
