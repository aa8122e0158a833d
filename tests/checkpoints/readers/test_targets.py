"""Which layers each group of a compressed-tensors config targets, and which it ignores."""

import pytest
import transformers
import transformers as tf
from checkpoint_cases import PROMPT, SAMPLES, group_of, small_mixtral
from helpers import sqnr
from networks import llama
from torch import nn

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints.readers.exported import Matrix
from dtype_bridge.checkpoints.readers.targets import config_for
from dtype_bridge.models.plans.disk_names import DiskNames

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FP8, INT8 = group_of("fp8"), group_of("int8_row")


def records(groups):
    return {name: Matrix(group, 8, 8, name) for name, group in groups.items()}


def targets_of(config):
    return [group["targets"] for group in config["config_groups"].values()]


def test_the_largest_group_may_target_the_class_and_the_rest_go_by_name():
    matrices = records({"a": INT8, "b": FP8, "d": None, "e": None, "f": None})
    matrices["c"] = Matrix(FP8, 8, 8, "in_memory")
    names = DiskNames(
        nn.ModuleDict({"a": nn.Linear(1, 1), "tied": nn.Linear(1, 1), "wte": nn.Embedding(1, 1)})
    )
    config = config_for(matrices, names, ["re:stack"], by_class=False)
    assert targets_of(config) == [["a"], ["b", "c", "in_memory"]]
    assert (
        config["ignore"] == ["d", "e", "f", "re:stack", "tied"] and "transform_config" not in config
    )
    assert targets_of(config_for(matrices, names, [], by_class=True)) == [["a"], ["Linear"]]


def test_a_shared_layer_is_ignored_under_each_name_and_a_quantized_one_under_none():
    layer = nn.Linear(1, 1)
    matrices = {"x": Matrix(FP8, 8, 8, "y"), "y": Matrix(None, 8, 8, "z")}
    config = config_for(matrices, DiskNames(nn.ModuleDict({"a": layer, "b": layer})), [], False)
    assert config["ignore"] == ["a", "b", "z"]


def test_with_no_model_the_usual_heads_are_ignored_unless_they_are_quantized():
    ignored = config_for(records({"m.lm_head": FP8}), None, [], False)["ignore"]
    assert "re:.*proj_out$" in ignored and "re:.*lm_head$" not in ignored


def test_experts_that_agree_are_one_pattern_and_others_one_each():
    matrices = records(
        {
            "a.experts.0.w1": FP8,
            "a.experts.1.w1": FP8,
            "b.experts.0.w1": INT8,
            "b.experts.1.w1": None,
        }
    )
    config = config_for(matrices, None, [], by_class=True)
    assert targets_of(config) == [[r"re:a\.experts\."], [r"re:b\.experts\.0\.w1$"]]
    assert r"re:b\.experts\.1\.w1$" in config["ignore"]


def test_experts_are_named_as_on_disk_and_as_transformers_renames_them():
    matrices = records({"model.layers.0.block_sparse_moe.experts.0.w1": FP8})
    assert targets_of(config_for(matrices, DiskNames(small_mixtral()), [], False)) == [
        [
            r"re:model\.layers\.0\.block_sparse_moe\.experts\.",
            r"re:model\.layers\.0\.mlp\.experts\.",
        ]
    ]


def test_the_first_quantized_embedding_targets_its_class_and_the_others_are_ignored():
    int4 = group_of("int4_group")
    matrices = {
        "z": Matrix(int4, 8, 8, "z", True),
        "wte": Matrix(INT8, 8, 8, "tokens", True),
    } | records({"fc": FP8})
    names = DiskNames(nn.ModuleDict({"tokens": nn.Embedding(1, 1), "wpe": nn.Embedding(1, 1)}))
    config = config_for(matrices, names, [], by_class=True)
    assert targets_of(config) == [["Linear"], ["wte", "tokens", "Embedding"], ["z"]]
    assert config["ignore"] == ["wpe"]


def test_rotated_layers_are_listed_by_their_size():
    groups = {
        name: group_of("fp8", rotate=size)
        for name, size in zip("abcd", (16, 64, 16, None), strict=True)
    }
    transforms = config_for(records(groups | {"e": None}), None, [], False)["transform_config"]
    found = [
        (each["head_dim"], each["apply"][0]["targets"])
        for each in transforms["config_groups"].values()
    ]
    assert found == [(16, ["a", "c"]), (64, ["b"])]


@pytest.mark.slow
def test_transformers_loads_a_quantized_embedding(tmp_path):
    llama(tied=False).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "out", "int8_row", embeddings=True)
    theirs = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ours = checkpoints.from_pretrained(tmp_path / "out")
    assert models.quantized_weight(ours.model.embed_tokens).scheme.name == "int8_row"
    assert sqnr(ours(SAMPLES).logits, theirs(SAMPLES).logits) > 100


@pytest.mark.slow
def test_transformers_loads_a_mix_of_schemes(tmp_path):
    model = llama().bfloat16()
    models.convert(model, "nvfp4", overrides={"o_proj": "fp8_row", "mlp": "int4_group"})
    checkpoints.save(model, tmp_path)
    # Not with dequantize=True, under which transformers takes every layer for the first group's.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert sqnr(model(PROMPT).logits, theirs(PROMPT).logits) > 35
