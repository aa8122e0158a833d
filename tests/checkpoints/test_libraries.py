"""The library that a model came from loads what we write, and so would vLLM."""

import json
import warnings

import diffusers
import pytest
import torch
import transformers as tf
from families import mixture
from helpers import sqnr
from networks import held_bytes, llama
from torch.testing import assert_close

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import verify

TOKENS = torch.tensor([[1, 5, 9, 2]])
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TEXT = SIZES | {"vocab_size": 128}


def llava():
    vision = tf.CLIPVisionConfig(**SIZES, image_size=32, patch_size=16)
    config = tf.LlavaConfig(
        vision_config=vision, text_config=tf.LlamaConfig(**TEXT), image_token_index=127
    )
    return tf.LlavaForConditionalGeneration(config)


def t5():
    config = tf.T5Config(d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4, vocab_size=128)
    return tf.T5ForConditionalGeneration(config)


MODELS = {
    "llava": (llava, ["vision_tower", "multi_modal_projector"]),
    "t5": (t5, []),
    "neox": (lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**TEXT)), ["dense_4h_to_h"]),
    "bert": (lambda: tf.BertForMaskedLM(tf.BertConfig(**TEXT)), []),
    "biogpt": (lambda: tf.BioGptForCausalLM(tf.BioGptConfig(**TEXT)), []),
    "vit": (
        lambda: tf.ViTForImageClassification(tf.ViTConfig(**SIZES, image_size=32)),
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


def test_from_pretrained_generates_and_holds_the_weights_quantized(tmp_path):
    model = models.convert(llama().bfloat16(), "nvfp4")
    model.generation_config.max_new_tokens = 3
    checkpoints.save(model, tmp_path)
    loaded = checkpoints.from_pretrained(tmp_path)
    assert torch.equal(loaded.generate(TOKENS), model.generate(TOKENS)) and not loaded.training
    assert held_bytes(loaded) == pytest.approx(held_bytes(model), rel=0.001)


def dit():
    return diffusers.DiTTransformer2DModel(
        num_attention_heads=4,
        attention_head_dim=16,
        num_layers=1,
        sample_size=8,
        num_embeds_ada_norm=10,
    ).eval()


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


def test_the_layers_that_vllm_fuses_share_their_global_scale(tmp_path):
    (model := llama().bfloat16()).save_pretrained(tmp_path / "source")
    with warnings.catch_warnings(action="error", category=UserWarning):
        checkpoints.convert(tmp_path / "source", tmp_path / "converted", "nvfp4")
        checkpoints.save(models.convert(model, "nvfp4"), tmp_path / "saved")
    unquantized = checkpoints.open(tmp_path / "source")
    for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        names = [f"model.layers.1.{part}_proj.weight" for part in parts]
        expected = max(unquantized[name].float().abs().max() for name in names) / (6 * 448)
        for folder in ("converted", "saved"):
            assert all(
                checkpoints.open(tmp_path / folder)[n].global_scale == expected for n in names
            )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hidden_act", "SiLU"),
        ("num_attention_heads", 0),
        ("hidden_size", "128"),
        ("vocab_size", -1),
    ],
)
def test_a_bad_config_is_named_with_its_field(tmp_path, field, value):
    llama().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(checkpoints.CheckpointError, match=f"config.json, at .*{field}={value!r}"):
        checkpoints.from_pretrained(tmp_path)


@pytest.mark.parametrize(("family", "unquantized"), [("Qwen3Moe", "gate"), ("GptOss", "experts")])
def test_verify_notices_what_vllm_would_build_quantized(tmp_path, family, unquantized):
    mixture(family).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", out := tmp_path / "out", "int4_group", [unquantized])
    assert verify(out).status == "right"
    config = json.loads((out / "config.json").read_text())
    ignored = config["quantization_config"]["ignore"]
    ignored[:] = [name for name in ignored if unquantized not in name]
    (out / "config.json").write_text(json.dumps(config))
    assert verify(out).status == "wrong" and "does not ignore it" in verify(out).cause


def test_load_refuses_to_drop_a_layers_bias(tmp_path):
    checkpoints.save(torch.nn.Sequential(torch.nn.Linear(8, 8)), tmp_path)
    with pytest.raises(checkpoints.CheckpointError, match="no place for the stored bias"):
        checkpoints.load(torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)), tmp_path)
