"""Whole diffusers pipelines: converted, saved and loaded in one call each."""

import copy

import diffusers
import peft
import pytest
import torch
from helpers import sqnr
from networks import held_bytes, stable_diffusion

import dtype_bridge as db
from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
PARTS = ["unet", "text_encoder", "vae"]


def image(pipeline):
    noise = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    return pipeline("a", num_inference_steps=2, latents=noise, output_type="pt").images


def shares(pipeline, original):
    return [
        held_bytes(getattr(pipeline, part)) / held_bytes(getattr(original, part)) for part in PARTS
    ]


def test_by_default_only_the_denoiser_is_converted():
    original = stable_diffusion()
    converted = models.convert(copy.deepcopy(original), "fp8")
    unet, *others = shares(converted, original)
    assert unet < 0.35 and others == [1, 1]
    assert shares(models.restore(converted), original) == [1, 1, 1]
    with pytest.raises(db.ArgumentError, match="text_encoder"):
        models.convert(original, "fp8", parts="text_encodr")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8_row", "nvfp4"])
def test_the_named_parts_are_saved_and_loaded_quantized(tmp_path, scheme):
    original = stable_diffusion()
    converted = models.convert(copy.deepcopy(original), scheme, parts=PARTS)
    checkpoints.save(converted, tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    assert shares(loaded, original) == shares(converted, original)
    assert max(shares(loaded, original)) < 0.4
    assert sqnr(image(converted), image(loaded)) > 80 and sqnr(image(original), image(loaded)) > 15


@pytest.mark.slow
@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("parts", [None, PARTS])
def test_a_folder_is_converted_as_the_pipeline_in_memory_is(tmp_path, variant, parts):
    original = stable_diffusion().to(torch.float16)
    original.save_pretrained(tmp_path / "source", variant=variant)
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "fp8_row", parts=parts)
    loaded = checkpoints.from_pretrained(tmp_path / "out", dtype="float32")
    original.to(torch.float32)
    converted = models.convert(copy.deepcopy(original), "fp8_row", parts=parts)
    assert shares(loaded, original) == shares(converted, original)
    assert sqnr(image(converted), image(loaded)) > 80


@pytest.mark.slow
def test_a_pipeline_is_calibrated_on_prompts():
    original = stable_diffusion()
    nearest = models.convert(copy.deepcopy(original), "nvfp4")
    gptq = models.convert(
        copy.deepcopy(original), "nvfp4", batches=[None], run=lambda pipeline, _: image(pipeline)
    )
    assert sqnr(image(original), image(gptq)) > sqnr(image(original), image(nearest)) + 3


def test_an_override_reaches_a_checkpoints_convolutions(tmp_path):
    stable_diffusion().unet.save_pretrained(tmp_path / "source")
    checkpoints.convert(
        tmp_path / "source", tmp_path / "out", "fp8", overrides={"conv1": "int8_row"}
    )
    written = checkpoints.open(tmp_path / "out")
    schemes = [written[f"down_blocks.0.resnets.0.conv{n}.weight"].scheme.name for n in (1, 2)]
    assert schemes == ["int8_row", "fp8"]


def test_the_layers_that_a_model_lists_are_those_that_diffusers_leaves():
    sizes = {"text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "num_layers": 1, "rope_max_seq_len": 32}
    model = diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=32, **sizes)
    plan = models.plan(model, "fp8")
    asked = models.plan(model, "fp8", overrides={"time_embedder.linear_1": "fp8"})
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    for name, entry in plan.layers.items():
        is_cast = model.get_submodule(name).weight.dtype == torch.float8_e4m3fn
        assert entry.is_quantized == is_cast, name
    assert asked.layers["condition_embedder.time_embedder.linear_1"].is_quantized


def test_each_part_is_loaded_in_the_dtype_that_it_had(tmp_path):
    pipeline = stable_diffusion()
    pipeline.unet.bfloat16()
    pipeline.text_encoder.half()
    checkpoints.save(models.convert(pipeline, "fp8"), tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    dtypes = [getattr(loaded, part).dtype for part in PARTS]
    assert dtypes == [torch.bfloat16, torch.float16, torch.float32]


def test_a_saved_lora_is_the_pipelines_own_again(tmp_path):
    pipeline = models.convert(stable_diffusion(), "int8_row")
    plain = image(pipeline)
    config = peft.LoraConfig(target_modules=["to_q", "conv1"], init_lora_weights=False)
    pipeline.unet.add_adapter(config, "style")
    checkpoints.save(pipeline, tmp_path / "out")
    loaded = checkpoints.from_pretrained(tmp_path / "out")
    assert sqnr(image(pipeline), image(loaded)) > 80 > sqnr(plain, image(loaded))
    loaded.set_adapters(["style"], [0.3])
    with pytest.raises(checkpoints.CheckpointError, match="strength"):
        checkpoints.save(loaded, tmp_path / "weaker")
    loaded.unload_lora_weights()
    assert sqnr(plain, image(loaded)) > 80
