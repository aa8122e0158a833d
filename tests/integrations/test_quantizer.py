"""Quantizing while a library loads a model, tried through transformers."""

import pytest
import torch
import transformers as tf
from families import TOKENS, mixture
from helpers import assert_same_bits, python_with_peak
from networks import held_bytes, llama
from quantized_loading import load, sharded_llama

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.integrations.transformers import DTypeBridgeConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def source(tmp_path):
    return sharded_llama(tmp_path / "source")


def gpt2():
    return tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=64, n_layer=1, n_head=4, vocab_size=96)).eval()


@pytest.mark.parametrize(
    ("make", "scheme", "options"),
    [
        (llama, "nvfp4", {}),
        (llama, "int8_row", {"embeddings": True}),
        (lambda: llama(tied=False), "W8A8", {"skip": ["lm_head"], "rotate": 32}),
        (llama, "mxfp4", {"overrides": {"mlp": "bf16"}}),
        (gpt2, "nvfp4", {}),
        (lambda: mixture("Mixtral"), "nvfp4", {}),
        (lambda: mixture("GptOss"), "mxfp4", {}),
        (lambda: mixture("DeepseekV3"), "fp8_block", {}),
    ],
)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_the_result_is_that_of_convert_bit_for_bit(tmp_path, make, scheme, options, dtype):
    make().save_pretrained(tmp_path)
    auto = tf.AutoModelForCausalLM
    config = DTypeBridgeConfig(scheme, **options)
    loaded, info = auto.from_pretrained(
        tmp_path, quantization_config=config, dtype=dtype, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    expected = models.convert(auto.from_pretrained(tmp_path, dtype=dtype), scheme, **options)
    assert_same_bits(loaded, expected)
    assert held_bytes(loaded) == held_bytes(expected)
    assert torch.equal(loaded(TOKENS).logits, expected(TOKENS).logits)


def test_it_takes_a_calibrated_plan(source):
    model = tf.AutoModelForCausalLM.from_pretrained(source)
    plan = models.plan(model, "nvfp4", activations="nvfp4", kv_cache="fp8")
    plan = models.calibrate(model, plan, [TOKENS])
    loaded = load(source, plan)
    assert_same_bits(loaded, models.convert(model, plan))
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_new_head_and_a_bare_model_are_converted_too(source):
    config = DTypeBridgeConfig("int8_row")
    classifier = tf.AutoModelForSequenceClassification.from_pretrained(
        source, quantization_config=config
    )
    assert models.quantized_weight(classifier.score).dequantize().std() > 0.005
    bare = tf.AutoModel.from_pretrained(source, quantization_config=config)
    assert_same_bits(bare, classifier.model)


def test_pickled_weights_are_converted_once_they_are_loaded(tmp_path):
    (model := llama()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_bits(load(tmp_path, "nvfp4"), models.convert(model, "nvfp4"))


def test_a_config_that_would_do_nothing_is_an_error(source):
    with pytest.raises(db.ArgumentError, match="not quantized. Give a scheme"):
        load(source)
    with pytest.raises(db.ArgumentError, match="need a scheme"):
        DTypeBridgeConfig(skip=["lm_head"])
    with pytest.raises(db.UnknownTypeError, match="nvfp4"):
        DTypeBridgeConfig("nvpf4")


def test_an_automatic_device_map_counts_the_quantized_bytes(source, tmp_path):
    expected = load(source, "nvfp4")
    room = {"cpu": 2 * held_bytes(expected)}  # The unquantized model is five times as large.
    loaded = load(source, "nvfp4", device_map="auto", max_memory=room, offload_folder=tmp_path)
    assert not any(parameter.is_meta for parameter in loaded.parameters())
    assert_same_bits(loaded, expected)


@pytest.mark.slow
def test_the_unquantized_model_is_never_in_memory(tmp_path):
    model = llama(hidden_size=1024, intermediate_size=2048, num_hidden_layers=16).bfloat16()
    model.save_pretrained(tmp_path / "large")
    llama().save_pretrained(tmp_path / "small")
    peak = python_with_peak(f"""
        from transformers import AutoModelForCausalLM as Auto
        from dtype_bridge.integrations.transformers import DTypeBridgeConfig
        def load(name):
            config = DTypeBridgeConfig("nvfp4")
            Auto.from_pretrained("{tmp_path}/" + name, quantization_config=config)
        load("small")
        print(peak_bytes_of(lambda: load("large")))
    """)
    assert int(peak) < 0.4 * held_bytes(model)  # NVFP4 takes 0.28 of it.


def test_a_config_is_described_in_plain_words():
    described = DTypeBridgeConfig("nvfp4", skip=["lm_head"], share_fused=False).to_dict()
    assert described == {"quant_method": "dtype_bridge", "scheme": "nvfp4", "skip": "['lm_head']"}
    assert DTypeBridgeConfig(models.plan(llama(), "fp8")).to_dict()["scheme"] == "a Plan"


def test_a_cache_needs_a_calibrated_plan():
    with pytest.raises(db.ArgumentError, match="kv_cache needs data"):
        DTypeBridgeConfig("fp8", kv_cache="fp8")
