"""Tiny models and steps that the tests of checkpoints and of layouts share."""

import contextlib
import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import transformers
import transformers as tf
from files import written
from networks import held_bytes, llama, mlp
from safetensors.torch import load_file

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints.readers.exported import ExportedTensor
from dtype_bridge.checkpoints.source import folder_source
from dtype_bridge.cli.app import main
from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.tensors.schemes import PRESETS

PROMPT = torch.tensor([[1, 5, 9, 2]])
WINDOWS = list(torch.randint(3, 90, (3, 1, 40), generator=torch.Generator().manual_seed(0)))
SAMPLES = torch.randint(3, 90, (3, 40), generator=torch.Generator().manual_seed(0))
PIPELINE_PARTS = ["unet", "text_encoder", "vae"]
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}
UP_PROJ = "model.layers.1.mlp.up_proj"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
ALL_GPUS = "a100 l40s h100 b200 rtx5090"
BLACKWELL = "b200 rtx5090"


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def weight_values(path, name="fc.weight"):
    weight = checkpoints.open(path)[name]
    return weight.dequantize(torch.float32) if isinstance(weight, db.QuantizedTensor) else weight


def byte_shares(pipeline, original):
    return [
        held_bytes(getattr(pipeline, part)) / held_bytes(getattr(original, part))
        for part in PIPELINE_PARTS
    ]


def generated_image(pipeline):
    noise = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    return pipeline("a", num_inference_steps=2, latents=noise, output_type="pt").images


def add_files(folder, *names, text="{}"):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def is_private(path):
    return not Path(path).stat().st_mode & 0o077


def by_transformers(folder):
    options = transformers.CompressedTensorsConfig(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=options, dtype="bfloat16"
    )


def gpt2():
    return tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=128, n_layer=1, n_head=4, vocab_size=96)).eval()


def converted(model, folder, scheme, **options):
    model.save_pretrained(folder / "source")
    checkpoints.convert(folder / "source", folder / "out", scheme, **options)
    return folder / "out"


def t5():
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(**sizes, vocab_size=96, decoder_start_token_id=0)
    return tf.T5ForConditionalGeneration(config).eval()


def tiny_whisper():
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


def tiny_vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**SIZES, image_size=16, patch_size=4)).eval()


def clip():
    vision = SIZES | {"image_size": 16, "patch_size": 4}
    return tf.CLIPModel(
        tf.CLIPConfig(text_config=SIZES | {"vocab_size": 96}, vision_config=vision)
    ).eval()


def qwen2():
    config = tf.Qwen2Config(**SIZES, num_key_value_heads=2, vocab_size=96)
    return tf.Qwen2ForCausalLM(config).eval()


def failing_gpus(report):
    return " ".join(gpu for gpu, cause in report.gpus.items() if cause)


@contextlib.contextmanager
def folder_with_a_source(folder):
    """Works in a folder that has the checkpoint "source", under the usual umask."""
    old_umask = os.umask(0o022)
    try:
        with contextlib.chdir(folder):
            checkpoints.save(mlp(), "source")
            yield
    finally:
        os.umask(old_umask)


def sharded_llama(folder):
    llama().bfloat16().save_pretrained(folder, max_shard_size=200_000)
    (folder / "tokenizer.json").write_text("{}")
    return folder


def small_llama(tied=False, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 40}
    return llama(tied, **sizes | changes).requires_grad_(False)


def small_mixtral(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 40}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_local_experts": 3}
    return tf.MixtralForCausalLM(tf.MixtralConfig(**sizes | changes)).eval().requires_grad_(False)


def group_of(weights, activations=None, static=False, rotate=None):
    """Returns a config's group for schemes or their names."""
    weights, activations = (PRESETS.get(each, each) for each in (weights, activations))
    return ConfigGroup(weights, activations, static, rotate)


def exported(name, like, scheme=None, **fields):
    """Returns the record of a tensor to write, which is quantized if there is a scheme."""
    value = like if scheme is None else db.quantize(like, scheme)
    return ExportedTensor(name, value, lambda: value, lambda: like, **fields)


def messages(caught):
    return [str(warning.message) for warning in caught]


def recorded_warnings():
    return warnings.catch_warnings(record=True, action="always")


def fused_attention():
    """Returns a model whose q, k and v are one matrix on disk."""
    return tf.NomicBertModel(tf.NomicBertConfig(**SIZES, vocab_size=40)).eval()


def saved(model, folder, scheme=None, **options):
    """Returns the folder, in which the model is saved, converted if there is a scheme."""
    checkpoints.save(model if scheme is None else models.convert(model, scheme, **options), folder)
    return folder


def source_in(folder, tensors=None, **config):
    """Returns a folder as a source. Any tensors are added to it, and any fields to its config."""
    if tensors is not None:
        file = folder / "model.safetensors"
        old = {name: t.clone() for name, t in load_file(file).items()} if file.exists() else {}
        written(folder, {name: t for name, t in (old | tensors).items() if t is not None})
    if config:
        file = folder / "config.json"
        file.write_text(
            json.dumps((json.loads(file.read_text()) if file.exists() else {}) | config)
        )
    return folder_source(checkpoints.Checkpoint(folder))
