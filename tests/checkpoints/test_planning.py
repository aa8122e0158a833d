"""What the one planner has to know of a folder, beyond the model of its config."""

import diffusers
import pytest
import torch
import transformers as tf
from checkpoint_cases import (
    SIZES,
    WINDOWS,
    bert,
    command,
    qwen2,
    saved,
    small_llama,
    source_in,
    tiny_vit,
)
from networks import llama, stable_diffusion
from safetensors.torch import save_file
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

from dtype_bridge import ArgumentError, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.planning import plan_of
from dtype_bridge.checkpoints.readers.obstacles import TRANSFORMERS_CONVOLUTION
from dtype_bridge.models.plans.plan import PlanOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def converted_layers(source, scheme="int8_row", **options):
    plan = plan_of(source, scheme, PlanOptions(**options))
    return [name for name, entry in plan.layers.items() if entry.scheme]


def test_with_no_model_a_matrix_is_a_linear_unless_its_name_or_rows_say_otherwise(tmp_path):
    rows = {
        "a.b.words": 40,
        "a.fc": 39,
        "a.gate_proj": 41,
        "a.words": 40,
        "words": 40,
        "a.b.c.words": 40,
    }
    rows |= dict.fromkeys(["wte", "a.embed_tokens", "a.gate", "a.router.layer", "lm_head"], 8)
    source = source_in(
        tmp_path, {f"{name}.weight": torch.ones(n, 5) for name, n in rows.items()}, vocab_size=40
    )
    assert sorted(converted_layers(source)) == ["a.b.c.words", "a.b.words", "a.fc", "a.gate_proj"]
    assert "wte" in converted_layers(source, overrides={"wte": "fp8"})
    assert converted_layers(source, overrides={nn.Linear: "fp8"})
    with pytest.raises(CheckpointError, match="^The class Conv1d needs the model"):
        converted_layers(source, skip=[nn.Conv1d], embeddings=True)


def neox():
    return tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**SIZES, vocab_size=40))


@pytest.mark.parametrize(
    ("make", "reasons"),
    [
        (small_llama, ["an output head"]), (neox, ["an output head"]),
        (lambda: small_llama(tied=True), []), (tiny_vit, [TRANSFORMERS_CONVOLUTION]),
    ],
)  # fmt: skip
def test_an_untied_head_and_transformers_convolutions_are_left(tmp_path, make, reasons):
    plan = plan_of(source_in(saved(make(), tmp_path)), "int8_row", PlanOptions())
    found = [entry.reason for entry in plan.layers.values()]
    assert [
        reason for reason in found if reason in ("an output head", TRANSFORMERS_CONVOLUTION)
    ] == reasons


def test_of_a_quantized_source_only_what_is_quantized_is_converted(tmp_path):
    source = source_in(
        saved(small_llama(), tmp_path, "fp8_row", skip=["self_attn", "up_proj", "gate_proj"])
    )
    assert converted_layers(source) == ["model.layers.0.mlp.down_proj", "lm_head"]
    assert converted_layers(source, embeddings=True)[0] == "model.embed_tokens"
    assert len(converted_layers(source, overrides={"self_attn": "fp8"})) == 6


def test_a_plan_loses_the_layers_that_the_checkpoint_lacks_unless_it_converts_them(tmp_path):
    model = nn.ModuleDict(
        {name: nn.Linear(5, 3, bias=False) for name in ("a", "tied", "left", "absent")}
    )
    model.tied.weight = model.a.weight
    source = source_in(tmp_path, {"a.weight": torch.ones(3, 5), "left.weight": torch.ones(3, 5)})
    plan = models.plan(model, "fp8", skip=["left", "absent"])
    assert list(plan_of(source, plan, PlanOptions()).layers) == ["a", "left"]
    with pytest.raises(
        CheckpointError, match="The plan converts absent, and the checkpoint has no"
    ):
        plan_of(source, models.plan(model, "fp8"), PlanOptions())
    with pytest.raises(ArgumentError, match="Give skip to models.plan"):
        plan_of(source, plan, PlanOptions(skip="a"))
    source = source_in(tmp_path, {"a.weight": None, "tied.weight": torch.ones(3, 5)})
    assert list(
        plan_of(
            source, models.plan(model, "fp8", skip=["a", "tied", "absent"]), PlanOptions()
        ).layers
    ) == ["left"]


def test_a_models_layer_that_is_not_stored_stays_in_the_plan_if_it_is_left_alone(tmp_path):
    source = source_in(saved(model := small_llama(), tmp_path), {"lm_head.weight": None})
    assert (
        "lm_head"
        in plan_of(source, models.plan(model, "fp8", skip="lm_head"), PlanOptions()).layers
    )


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_override_that_names_a_parent_reaches_a_quantized_sources_other_layers(tmp_path):
    llama().save_pretrained(tmp_path / "a")
    checkpoints.convert(tmp_path / "a", tmp_path / "b", "nvfp4", skip=["self_attn"])
    checkpoints.convert(tmp_path / "b", tmp_path / "c", "nvfp4", overrides={"self_attn": "fp8_row"})
    weight = checkpoints.open(tmp_path / "c")["model.layers.0.self_attn.q_proj.weight"]
    assert weight.scheme.name == "fp8_row"


@pytest.mark.slow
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
