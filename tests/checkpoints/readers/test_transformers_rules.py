"""transformers reads each folder that we write rightly, at its real task, or it refuses it."""

import json

import pytest
import torch
import transformers as tf
from families import TOKENS, mixture
from helpers import sqnr
from networks import held_bytes, llama

from dtype_bridge import checkpoints, models
from dtype_bridge.integrations.transformers import DTypeBridgeConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def gpt2():
    return tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=128, n_layer=1, n_head=4, vocab_size=96)).eval()


def qwen2():
    config = tf.Qwen2Config(**SIZES, num_key_value_heads=2, vocab_size=96)
    return tf.Qwen2ForCausalLM(config).eval()


def t5():
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(**sizes, vocab_size=96, decoder_start_token_id=0)
    return tf.T5ForConditionalGeneration(config).eval()


def whisper():
    sizes = {
        "d_model": 64,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "max_source_positions": 16,
    }
    parts = {
        f"{part}_{size}": 2
        for part in ("encoder", "decoder")
        for size in ("layers", "attention_heads")
    }
    tokens = {
        "vocab_size": 96,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 1,
    }
    config = tf.WhisperConfig(
        **sizes, **parts, **tokens, num_mel_bins=8, begin_suppress_tokens=None
    )
    return tf.WhisperForConditionalGeneration(config).eval()


def bert():
    return tf.BertModel(tf.BertConfig(**SIZES, vocab_size=96)).eval()


def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**SIZES, image_size=16, patch_size=4)).eval()


def clip():
    vision = SIZES | {"image_size": 16, "patch_size": 4}
    return tf.CLIPModel(
        tf.CLIPConfig(text_config=SIZES | {"vocab_size": 96}, vision_config=vision)
    ).eval()


def converted(model, folder, scheme, **options):
    model.save_pretrained(folder / "source")
    checkpoints.convert(folder / "source", folder / "out", scheme, **options)
    return folder / "out"


@pytest.mark.parametrize(
    ("make", "scheme", "options"),
    [
        (llama, "int8_row", {"rotate": 32}),
        (lambda: mixture("Qwen3Moe"), "nvfp4", {}),
        (lambda: mixture("Mixtral"), "W8A8", {}),
        (lambda: mixture("GraniteMoe"), "int4_group", {"for_vllm": True}),
        (gpt2, "nvfp4", {}),
        (gpt2, "fp8_row", {}),
    ],
    ids=["rotation", "nvfp4 experts", "int8 experts", "for vLLM", "packed Conv1D", "Conv1D"],
)
def test_what_it_would_misread_makes_it_raise_and_name_our_loader(tmp_path, make, scheme, options):
    model = make()
    out = converted(model, tmp_path, scheme, **options)
    with pytest.raises(ValueError, match="use dtype_bridge.checkpoints.from_pretrained"):
        tf.AutoModelForCausalLM.from_pretrained(out)
    assert tf.AutoConfig.from_pretrained(out).model_type == model.config.model_type

    options.pop("for_vllm", None)
    expected = models.convert(model, scheme, skip=["lm_head"], **options)
    through_config = type(model).from_pretrained(out, quantization_config=DTypeBridgeConfig())
    for loaded in checkpoints.from_pretrained(out), through_config:
        assert sqnr(expected(TOKENS).logits, loaded(TOKENS).logits) > 100
        assert held_bytes(loaded) == pytest.approx(held_bytes(expected), rel=0.01)
    report = checkpoints.verify(out)
    assert (report.status, report.job) == ("unknown", "generate") and "raise" in report.cause


def test_a_folder_from_elsewhere_that_it_misreads_is_not_called_right(tmp_path):
    out = converted(llama(), tmp_path, "int8_row", rotate=32)
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["quantization_status"] = "compressed"
    (out / "config.json").write_text(json.dumps(config))
    assert "misreads rotated layers" in checkpoints.verify(out).cause


@pytest.mark.parametrize("scheme", ["W8A8", pytest.param("nvfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("make", "job"),
    [
        (t5, "generate"),
        (whisper, "generate"),
        (bert, "encode"),
        (vit, "see an image"),
        (clip, "encode"),
    ],
)
def test_a_model_does_its_job_at_the_first_call(tmp_path, make, job, scheme):
    report = checkpoints.verify(converted(make(), tmp_path, scheme))
    assert (report.status, report.job) == ("right", job) and report.outputs_sqnr > 20, report


@pytest.mark.parametrize("make", [t5, whisper, bert])
def test_verify_notices_a_folder_that_fails_at_its_job(tmp_path, make):
    out = converted(make(), tmp_path, "W8A8")
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]["dequantize"]
    (out / "config.json").write_text(json.dumps(config))
    assert "transformers fails with" in checkpoints.verify(out).cause


def test_an_encoder_in_several_schemes_is_refused(tmp_path):
    out = converted(t5(), tmp_path, "int8_row", overrides={"wo": "fp8_row", "wi": "fp8_row"})
    with pytest.raises(ValueError, match="dtype_bridge"):
        tf.AutoModelForSeq2SeqLM.from_pretrained(out)


def test_a_decoder_that_sentence_transformers_holds_is_dequantized_as_it_loads(tmp_path):
    (model := llama()).save_pretrained(tmp_path / "source")
    (tmp_path / "source/modules.json").write_text("[]")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "W8A8")
    loaded = tf.AutoModel.from_pretrained(tmp_path / "out")
    assert sqnr(model.model(TOKENS)[0], loaded.forward(TOKENS)[0]) > 30


def test_layers_with_a_bias_are_rotated_only_by_an_override():
    def rotated(plan):
        return {name.rpartition(".")[2] for name, entry in plan.layers.items() if entry.rotate}

    with pytest.warns(UserWarning, match="has a bias, so these are not rotated"):
        plan = models.plan(qwen2(), "mxfp4", rotate=32, overrides={"self_attn": "nvfp4"})
    assert rotated(plan) == {"o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"}
    assert "q_proj" in rotated(
        models.plan(qwen2(), "mxfp4", rotate=32, overrides={"q_proj": {"rotate": 32}})
    )
    assert "query" in rotated(models.plan(bert(), "mxfp4", rotate=32))


def resnet():
    config = tf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1])
    return tf.ResNetForImageClassification(config)


@pytest.mark.parametrize(
    ("make", "way_out", "skip"),
    [
        (lambda: mixture("GraniteMoe"), "for_vllm=True", "experts"),
        (lambda: mixture("GptOss"), "in mxfp4", "experts"),
        (resnet, "DTypeBridgeConfig", torch.nn.Conv2d),
    ],
)
def test_leaving_most_unquantized_is_an_error_that_names_the_way_out(tmp_path, make, way_out, skip):
    with pytest.raises(checkpoints.CheckpointError, match=f"would stay unquantized.*{way_out}"):
        converted(make(), tmp_path, "fp8_row")
    assert not (tmp_path / "out").exists()
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "fp8_row", skip=[skip])
    assert checkpoints.open(tmp_path / "out")._quantized


def test_the_experts_of_a_layer_are_all_written_quantized_or_none(tmp_path):
    sizes = SIZES | {"hidden_size": 128, "moe_intermediate_size": 64, "num_key_value_heads": 2}
    config = tf.Qwen3MoeConfig(**sizes, num_experts=2, num_experts_per_tok=1, vocab_size=96)
    with pytest.warns(UserWarning, match="whole groups of 128"):
        checkpoints.save(models.convert(tf.Qwen3MoeForCausalLM(config), "int4_group"), tmp_path)
    assert not any("experts" in name for name in checkpoints.open(tmp_path)._quantized)
