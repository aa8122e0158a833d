"""What the one planner has to know of a folder, beyond the model of its config."""

import diffusers
import pytest
import torch
from checkpoint_cases import WINDOWS, bert, command, qwen2
from networks import llama, stable_diffusion
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaMLP

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_saved_plan_converts_a_checkpoint_as_it_converts_the_model(tmp_path):
    model = llama(tied=False)
    model.save_pretrained(tmp_path / "source")
    plan = models.plan(model, "nvfp4", "lm_head", {"down_proj": "fp8_row"}, "fp8", kv_cache="fp8")
    plan = models.calibrate(model, plan, WINDOWS, operators=False)
    plan.save(tmp_path / "plan.json")
    assert (
        command("convert", tmp_path / "source", tmp_path / "out", "--plan", tmp_path / "plan.json")
        == 0
    )
    expected = models.convert(model, plan)(WINDOWS[0]).logits
    torch.testing.assert_close(
        checkpoints.from_pretrained(tmp_path / "out")(WINDOWS[0]).logits, expected
    )


@pytest.mark.parametrize("options", [{"skip": [LlamaMLP]}, {"embeddings": True}])
def test_what_needs_the_architecture_is_refused_without_it(tmp_path, options):
    save_file(llama(tied=False).state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(checkpoints.CheckpointError, match="needs the model"):
        checkpoints.convert(tmp_path / "weights.safetensors", tmp_path / "out", "fp8", **options)


def test_an_override_that_names_a_parent_reaches_a_quantized_sources_other_layers(tmp_path):
    llama().save_pretrained(tmp_path / "a")
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "nvfp4", skip=["self_attn"])
    checkpoints.convert(tmp_path / "b", tmp_path / "c", "nvfp4", overrides={"self_attn": "fp8_row"})
    weight = checkpoints.open(tmp_path / "c")["model.layers.0.self_attn.q_proj.weight"]
    assert weight.scheme.name == "fp8_row"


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
