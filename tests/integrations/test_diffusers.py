"""DTypeBridgeConfig for diffusers' models and pipelines."""

import diffusers
import pytest
import torch
from helpers import assert_same_bits
from networks import flux, held_bytes, stable_diffusion

from dtype_bridge import checkpoints, models
from dtype_bridge.integrations import transformers
from dtype_bridge.integrations.diffusers import DTypeBridgeConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("shard_size", ["10GB", "100KB"])
@pytest.mark.parametrize(("scheme", "dtype"), [("nvfp4", torch.float32), ("W8A8", torch.bfloat16)])
def test_the_result_is_that_of_convert_and_is_saved_quantized(tmp_path, scheme, dtype, shard_size):
    model, inputs = flux()
    model.save_pretrained(tmp_path / "source", max_shard_size=shard_size)
    cls, inputs = type(model), [tensor.to(dtype) for tensor in inputs]
    config = DTypeBridgeConfig(scheme)
    loaded = cls.from_pretrained(tmp_path / "source", quantization_config=config, torch_dtype=dtype)
    expected = models.convert(cls.from_pretrained(tmp_path / "source", torch_dtype=dtype), scheme)
    assert_same_bits(loaded, expected)
    assert torch.equal(loaded(*inputs).sample, expected(*inputs).sample)

    loaded.save_pretrained(tmp_path / "out")
    config = DTypeBridgeConfig()
    again = cls.from_pretrained(tmp_path / "out", quantization_config=config, torch_dtype=dtype)
    assert_same_bits(again, expected)
    with pytest.raises(ValueError, match="compressed-tensors"):
        cls.from_pretrained(tmp_path / "out")


def test_a_device_map_that_spills_to_disk(tmp_path):
    model, inputs = flux()
    model.save_pretrained(tmp_path / "source")
    device_map = {name: "disk" if "blocks" in name else "cpu" for name, _ in model.named_children()}
    loaded = type(model).from_pretrained(
        tmp_path / "source",
        quantization_config=DTypeBridgeConfig("nvfp4"),
        device_map=device_map,
        offload_folder=tmp_path / "spill",
    )
    assert all(parameter.is_meta for parameter in loaded.transformer_blocks.parameters())
    assert torch.equal(loaded(*inputs).sample, models.convert(model, "nvfp4")(*inputs).sample)


@pytest.mark.slow
def test_a_pipeline(tmp_path):
    (original := stable_diffusion()).save_pretrained(tmp_path / "source")
    parts = {
        "unet": DTypeBridgeConfig("int8_row"),
        "text_encoder": transformers.DTypeBridgeConfig("fp8_row"),
    }
    config = diffusers.PipelineQuantizationConfig(quant_mapping=parts)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path / "source", quantization_config=config
    )
    assert_same_bits(pipeline.unet, models.convert(original.unet, "int8_row"))
    assert_same_bits(pipeline.text_encoder, models.convert(original.text_encoder, "fp8_row"))
    image = pipeline("a", num_inference_steps=1, output_type="pt").images
    assert image.isfinite().all()

    pipeline.save_pretrained(tmp_path / "out")
    assert held_bytes(checkpoints.from_pretrained(tmp_path / "out").unet) == held_bytes(
        pipeline.unet
    )
    parts = {"unet": DTypeBridgeConfig(), "text_encoder": transformers.DTypeBridgeConfig()}
    config = diffusers.PipelineQuantizationConfig(quant_mapping=parts)
    again = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path / "out", quantization_config=config
    )
    assert_same_bits(again.unet, pipeline.unet)
