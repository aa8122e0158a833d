"""Loads a checkpoint with the library that it is for, and compares that model with ours."""

import json

import pytest
import transformers as tf
from checkpoint_cases import ALL_GPUS, bert, converted, t5, tiny_whisper
from networks import llama
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FOUR_HEADS = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}

TEXT = FOUR_HEADS | {"vocab_size": 128}


def tiny_llava():
    vision = tf.CLIPVisionConfig(**FOUR_HEADS, image_size=32, patch_size=16)
    config = tf.LlavaConfig(
        vision_config=vision, text_config=tf.LlamaConfig(**TEXT), image_token_index=127
    )
    return tf.LlavaForConditionalGeneration(config)


def tiny_t5():
    config = tf.T5Config(d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4, vocab_size=128)
    return tf.T5ForConditionalGeneration(config)


MODELS = {
    "llava": (tiny_llava, ["vision_tower", "multi_modal_projector"]),
    "t5": (tiny_t5, []),
    "neox": (lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**TEXT)), ["dense_4h_to_h"]),
    "bert": (lambda: tf.BertForMaskedLM(tf.BertConfig(**TEXT)), []),
    "biogpt": (lambda: tf.BioGptForCausalLM(tf.BioGptConfig(**TEXT)), []),
    "vit": (
        lambda: tf.ViTForImageClassification(tf.ViTConfig(**FOUR_HEADS, image_size=32)),
        ["attention", "patch_embeddings"],
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*written unquantized")
@pytest.mark.parametrize("scheme", ["int8_row", "nvfp4"])
@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_what_save_and_convert_write(tmp_path, name, scheme):
    make, skip = MODELS[name]
    (model := make().eval()).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "converted", scheme, skip)
    checkpoints.save(models.convert(model, scheme, skip=skip), tmp_path / "saved")
    for folder in ("converted", "saved"):
        report = verify(tmp_path / folder)
        assert report.status == "right" and report.outputs_sqnr > 35, report
        assert checkpoints.open(tmp_path / folder)._quantized
    loaded = models.restore(checkpoints.from_pretrained(tmp_path / "saved"))
    assert_close(loaded.state_dict(), models.restore(model).state_dict(), rtol=0, atol=0)


def test_verification_notices_a_checkpoint_that_transformers_misreads(tmp_path):
    checkpoints.save(models.convert(llama(), "fp8_row"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["ignore"].append("re:.*o_proj")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "o_proj.weight_scale is unexpected" in verify(tmp_path).cause


@pytest.mark.parametrize("make", [t5, tiny_whisper, bert])
def test_verify_notices_a_folder_that_fails_at_its_job(tmp_path, make):
    out = converted(make(), tmp_path, "W8A8")
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]["dequantize"]
    (out / "config.json").write_text(json.dumps(config))
    assert "transformers fails with" in checkpoints.verify(out).cause


def test_a_named_gpu_is_the_gate(tmp_path):
    checkpoints.save(models.convert(llama(num_hidden_layers=1).bfloat16(), "W8A8"), tmp_path)
    assert checkpoints.verify(tmp_path, "NVIDIA H100").status == "right"
    report = checkpoints.verify(tmp_path, gpu="gb200")
    assert report.status == "wrong" and "no int8 product on Blackwell" in report.cause
    assert list(report.gpus) == [*ALL_GPUS.split(), "gb200"]
    with pytest.raises(db.ArgumentError, match="Unknown GPU"):
        checkpoints.verify(tmp_path, "h101")
    with pytest.raises(db.ArgumentError, match="number of GPUs"):
        checkpoints.verify(tmp_path, tensor_parallel=0)


def test_a_gpu_is_no_gate_where_the_rules_are_not_known(tmp_path):
    import transformers as tf

    config = tf.BertConfig(
        hidden_size=32,
        num_attention_heads=2,
        num_hidden_layers=1,
        intermediate_size=32,
        vocab_size=64,
    )
    checkpoints.save(models.convert(tf.BertModel(config), "int8_row"), tmp_path)
    report = checkpoints.verify(tmp_path, "h100")
    assert (report.status, report.gpus) == ("unknown", {})
