"""What the publishers' configs have in common."""

import copy
from types import SimpleNamespace

import pytest
import transformers as tf
from compressed_tensors import quantization as ct
from files import edit_json

from dtype_bridge import ArgumentError
from dtype_bridge.layouts.config import (
    IGNORED,
    NESTED,
    NO_TARGET,
    LayerConfig,
    find_block,
    for_linears,
    is_expert,
    method_of,
    names_in,
    setting,
    without_quantization_config,
    word,
)
from dtype_bridge.tensors.schemes import PRESETS


def test_a_setting_is_that_of_the_first_key_that_is_not_null():
    assert setting({"a": None, "b": 0, "c": 3}, int, "a", "b", "c") == 0
    assert setting({"a": None}, int, "a", "b") is None


@pytest.mark.parametrize(
    ("read", "block", "message"),
    [
        (word, [3], r"An object with 'a' was expected, not \[3\]"),
        (word, {"b": 3}, "^a cannot be 3"),
        (names_in, {"b": ["x", 3]}, r"^a must list strings, not \['x', 3\]"),
    ],
)
def test_a_setting_of_another_kind_is_refused_by_its_usual_key(read, block, message):
    with pytest.raises(ArgumentError, match=message):
        read(block, "a", "b")


def test_a_word_loses_its_case_its_spaces_and_torchs_prefix():
    assert word({"a": " Torch.Float16 "}, "a") == "float16"
    assert word({"a": ct.QuantizationStrategy.TENSOR_GROUP}, "a") == "tensor_group"
    assert word({}, "a") == ""


@pytest.mark.parametrize(
    ("given", "names"),
    [(None, []), ("fc", ["fc"]), ((" a ", " ", "cafe\u0301"), ["a", "caf\xe9"])],
)
def test_names_are_a_list_or_one_string(given, names):
    assert names_in({"skip": given}, "skip") == names


def test_an_expert_has_experts_as_a_whole_part_of_its_name():
    names = "experts", "mlp.experts.0.w1", "mlp.shared_experts.w1", "experts_gate"
    assert [is_expert(name) for name in names] == [True, True, False, False]


DENSE = LayerConfig(PRESETS["fp8"])


@pytest.mark.parametrize(
    ("entries", "name", "is_skipped"),
    [
        (None, "lm_head", True), (None, "fc", False), ([], "lm_head", False),
        (["layers.1."], "layers.1.fc", True), (["layers.1"], "layers.10.fc", False),
        (["layers.1"], "layersx1.fc", False), (["gate"], "layers.0.mlp.gate", True),
        (["gate"], "layers.0.gate.fc", False), (["*.attn.*"], "layers.0.attn.q", True),
        (["*.attn.*"], "layers.0.mlp.q", False),
        (["x", r"layers.\d+.mlp"], "layers.12.mlp.fc", True),
    ],
)  # fmt: skip
@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
def test_a_skip_is_a_prefix_of_whole_parts_a_suffix_or_a_glob(key, entries, name, is_skipped):
    choice = for_linears("fp8", {key: entries}, DENSE).choose(["other", name], ["Linear"])
    assert choice == (IGNORED if is_skipped else DENSE)


def test_a_bad_regex_is_refused_with_its_key():
    with pytest.raises(ArgumentError, match="'modules_to_not_convert' is not a valid pattern"):
        for_linears("fp8", {"ignored_layers": ["a("]}, DENSE)


def test_linears_and_experts_are_the_targets():
    experts = LayerConfig(PRESETS["mxfp4"])
    config = for_linears("fp8", {}, DENSE, experts)
    assert config.choose(["mlp.experts", "fc"], ["Stack"]) == experts
    assert config.choose(["fc", "mlp.experts"], ["Conv2d"]) == NO_TARGET
    assert for_linears("fp8", {}, DENSE).choose(["mlp.experts"], []) == DENSE
    assert not (config.text_only or config.is_symmetric or NO_TARGET.static)


BLOCK = {"quant_method": "fp8"}


@pytest.mark.parametrize(
    ("config", "expert_dtype", "is_nested"),
    [
        ({"quantization_config": BLOCK, "text_config": {"quantization": {"a": 1}}}, None, False),
        (
            {"quantization_config": "none", "compression_config": BLOCK, "expert_dtype": "fp4"},
            "fp4",
            False,
        ),
        ({"quantization_config": {}, "quantization": BLOCK}, None, False),
        ({"quantization_config": {"quantization": BLOCK}}, None, False),
        ({"quantization_config": SimpleNamespace(to_dict=BLOCK.copy)}, None, False),
        ({"text_config": {"quantization_config": BLOCK, "expert_dtype": "fp8"}}, "fp8", True),
        (tf.PretrainedConfig(quantization_config=BLOCK), None, False),
    ],
    ids=range(7),
)
def test_the_block_is_found_under_each_publishers_key(config, expert_dtype, is_nested):
    assert find_block(config) == BLOCK | {"expert_dtype": expert_dtype, NESTED: is_nested}


def test_a_bare_block_is_itself_and_a_plain_config_has_none():
    for block in BLOCK, {"quant_algo": "FP8"}, {"config_groups": {}}:
        assert find_block(block) == block
    assert find_block({"hidden_size": 8}) is None
    with pytest.raises(ArgumentError, match="a dict or a transformers object, not 3"):
        find_block(3)


def test_a_folders_config_comes_before_modelopts_own_file(tmp_path):
    assert find_block(tmp_path) is None
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert find_block(str(tmp_path))["quant_algo"] == "FP8"
    edit_json(tmp_path / "config.json", quantization_config=BLOCK)
    assert find_block(tmp_path)["quant_method"] == "fp8"


def test_blocks_are_removed_at_both_levels_of_a_copy():
    config = {"a": 1, "quantization": BLOCK, "text_config": {"b": 2, "compression_config": BLOCK}}
    before = copy.deepcopy(config)
    assert (
        without_quantization_config(config) == {"a": 1, "text_config": {"b": 2}}
        and config == before
    )
    assert without_quantization_config({"text_config": None}) == {"text_config": None}


@pytest.mark.parametrize(
    ("block", "method"),
    [({"quant_method": "Auto_Round"}, "auto-round"), ({"quant_method": "modelopt_fp4"}, "modelopt"),
     ({"quant_algo": "", "config_groups": {}}, "modelopt"),
     ({"config_groups": {}}, "compressed-tensors"), ({}, "")],
)  # fmt: skip
def test_the_method_is_named_or_follows_from_the_keys(block, method):
    assert method_of(block) == method
