import itertools
import json
from unittest import mock

import pytest
import torch
import transformers
from families import mixture
from helpers import ROOT
from networks import Function, llama
from small_runs import linears, small_experts
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.checkpoints.readers.architectures import blank_model
from dtype_bridge.layouts.config import HfQuantization, LayerConfig
from dtype_bridge.models.plans.hf_choices import choices_for
from dtype_bridge.models.plans.inventory import Survey

CONFIGS = ROOT.parent / "shared/data/hf-configs"


def with_linears(*names):
    root = nn.Module()
    for name in names:
        parent, (*path, leaf) = root, name.split(".")
        for part in path:
            if part not in parent._modules:
                parent.add_module(part, nn.Module())
            parent = parent._modules[part]
        parent.add_module(leaf, nn.Linear(32, 32, device="meta"))
    return root


def scheme_of(config, name):
    return models.Plan.from_hf_config(config, with_linears(name)).layers[name].scheme


def compressed(weights=None, **more):
    group = {"targets": ["Linear"], "weights": weights or {"num_bits": 8, "type": "float"}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | more


# As the loaders of transformers and compressed-tensors decide, and as ModelOpt's files are.
@pytest.mark.parametrize(
    ("entry", "name", "fp8", "compressed_tensors", "modelopt"),
    [
        ("model.layers.1", "model.layers.10.mlp.up_proj", False, False, False),
        ("model.layers.1.", "model.layers.10.mlp.up_proj", False, False, False),
        ("model.layers.1.", "model.layers.1.mlp.up_proj", True, True, True),
        ("model.language_model.layers.1.up", "model.layers.1.up", True, True, True),
        ("cafe\u0301.fc", "caf\xe9.fc", True, True, True),
        ("model.layers.1", "model.layers.1.mlp.up_proj", True, False, True),
        ("model.layers.1*", "model.layers.10.mlp.up_proj", False, False, False),
        ("gate", "mlp.gate_proj", False, False, False),
        ("gate", "mlp.shared_expert_gate", True, False, False),
        ("model.layers.*.self_attn", "model.layers.2.self_attn.q_proj", True, False, True),
        ("re:.*self_attn.*", "model.self_attn.q_proj", False, True, False),
        ("*.attn.*", "layers.0.attn.wq", True, False, True),
        ("Linear", "head", False, True, False),
    ],
)
def test_each_method_skips_by_its_own_rules(entry, name, fp8, compressed_tensors, modelopt):
    configs = [
        {"quant_method": "fp8", "modules_to_not_convert": [entry]},
        compressed(ignore=[entry]),
        {"quant_algo": "FP8", "exclude_modules": [entry]},
    ]
    assert [scheme_of(c, name) is None for c in configs] == [fp8, compressed_tensors, modelopt]


@pytest.mark.outside_data
@pytest.mark.parametrize(
    ("file", "scheme", "converted", "left"),
    [
        ("ct_float_llama4", "fp8_row", "model.layers.0.mlp.up_proj", None),
        ("ct_int4_kimi_k2_5", db.Scheme("int4", 32), "m.mlp.experts.0.up_proj", "m.mlp.up_proj"),
        ("ct_nvfp4_qwen3_5_moe", "nvfp4", "m.q_proj", "model.visual.blocks.0.attn.qkv"),
        ("fp8_deepseek_v3_2", db.Scheme("e4m3", (128, 128), "e8m0"), "m.q_proj", "lm_head"),
        (
            "fp8_qwen3_30b_a3b",
            "fp8_block",
            "model.layers.0.mlp.gate_proj",
            "model.layers.0.mlp.gate",
        ),
        ("modelopt_nvfp4_glm_5_1", "nvfp4", "model.layers.10.mlp.experts.0.w", "model.layers.1.w"),
        ("modelopt_sidecar_qwen3_235b.hf_quant_config", "nvfp4", "m.q_proj", "lm_head"),
        ("mxfp4_gpt_oss_20b", "mxfp4", "model.layers.0.mlp.experts", "model.layers.0.self_attn.q"),
    ],
)
def test_real_configs(file, scheme, converted, left):
    path = CONFIGS / f"{file}.json"
    if not path.exists():
        pytest.skip("needs the collected Hugging Face configs, which are kept outside")
    for config in (path, str(path), json.loads(path.read_text())):
        assert str(scheme_of(config, converted)) == str(scheme)
        assert left is None or scheme_of(config, left) is None


def test_transformers_objects_and_folders_are_read(tmp_path):
    model = llama(tied=False)
    model.config.quantization_config = transformers.FineGrainedFP8Config()
    model.config.save_pretrained(tmp_path)
    (tmp_path / "other.json").write_text('{"loss": NaN, "quant_method": "fp8"}')
    assert scheme_of(tmp_path / "other.json", "fc").name == "fp8"
    for config in (model.config, model.config.quantization_config, tmp_path):
        plan = models.Plan.from_hf_config(config, model)
        entry = plan.layers["model.layers.0.mlp.up_proj"]
        assert (entry.scheme.name, entry.activations) == ("fp8_block", db.Scheme("e4m3", 128))
        assert plan.layers["lm_head"].scheme is None
    assert models.convert(model, plan)(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "quark"}}, "'quark' is not supported"),
        ({"quant_method": "fbgemm_fp8"}, "'fbgemm_fp8' is not supported"),
        ({"quant_method": "gptq", "bits": 3}, "not 3-bit"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "fp8", "expert_dtype": "int2"}, "expert_dtype"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "weight_block_size cannot be 128"),
        (compressed({"num_bits": 4, "group_size": 8, "actorder": "group"}), "actorder"),
        (compressed({"strategy": "attn_head"}), "attn_head"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (
            compressed(transform_config={"config_groups": {"R1": {"type": "random-matrix"}}}),
            "transform_config",
        ),
        ({"model_type": "llama"}, "no quantization_config"),
        ("absent.json", "no file absent.json"),
    ],
)
def test_what_we_cannot_represent_is_refused_by_name(config, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        scheme_of(config, "fc")


# The bytes of the routed experts, by arithmetic: layers x experts x 3 x H x I x width.
@pytest.mark.slow
@pytest.mark.outside_data
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("file", "values", "width", "quantized", "unquantized"),
    [
        ("fp8_qwen3_30b_a3b", 48 * 128 * 3 * 2048 * 768, 1 + 4 / 128**2, "q_proj", "lm_head"),
        ("fp8_deepseek_v3_2", 58 * 256 * 3 * 7168 * 2048, 1 + 1 / 128**2, "wq_b", "weights_proj"),
        ("mxfp4_gpt_oss_20b", 24 * 32 * 3 * 2880 * 2880, 17 / 32, "down_proj", "q_proj"),
        (
            "ct_int4_kimi_k2_5",
            60 * 384 * 3 * 7168 * 2048,
            0.5 + 4 / 32,
            "experts.gate_up_proj",
            "fc1",
        ),
        (
            "modelopt_nvfp4_glm_5_1",
            75 * 256 * 3 * 6144 * 2048,
            9 / 16,
            "experts.gate_up_proj",
            "o_proj",
        ),
        (
            "ct_nvfp4_qwen3_5_moe",
            48 * 256 * 3 * 3072 * 1024,
            9 / 16,
            "o_proj",
            "shared_expert_gate",
        ),
    ],
)
def test_published_models_are_planned_with_their_experts(
    file, values, width, quantized, unquantized
):
    if not (path := CONFIGS / f"{file}.json").exists():
        pytest.skip("needs the collected Hugging Face configs, which are kept outside")
    plan = models.Plan.from_hf_config(
        path, blank_model(json.loads(path.read_text()), torch.bfloat16)
    )
    experts = sum(entry.nbytes for entry in plan.layers.values() if entry.batch_dims)
    assert experts == pytest.approx(values * width, rel=0.002)
    for leaf, expected in ((quantized, {True}), (unquantized, {False})):
        assert {e.is_quantized for n, e in plan.layers.items() if n.endswith(leaf)} == expected


def test_a_config_names_layers_as_they_are_on_disk_or_in_vllm():
    def schemes(family, config):
        layers = models.Plan.from_hf_config(config, mixture(family)).layers
        return {n.removeprefix("model.layers.0."): str(e.scheme) for n, e in layers.items()}

    skipped = {"quant_algo": "NVFP4", "ignore": ["model.layers.0.block_sparse_moe*"]}
    assert schemes("Mixtral", skipped)["mlp.experts.down_proj"] == "None"
    v4 = {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}}
    by_layer = schemes("DeepseekV4", v4)
    assert (by_layer["mlp.experts.down_proj"], by_layer["self_attn.kv_proj"]) == ("mxfp4", "fp8")
    fused = compressed()
    fused["config_groups"]["group_0"]["targets"] = [
        "re:.*attn.fused_wqa_wkv$",
        "re:.*ffn.*up_proj$",
    ]
    assert {name for name, scheme in schemes("DeepseekV4", fused).items() if scheme == "fp8"} == {
        "self_attn.q_a_proj", "self_attn.kv_proj", "mlp.experts.gate_up_proj",
        "mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj",
    }  # fmt: skip


def test_modelopts_nvfp4_is_weight_only_if_its_groups_have_no_inputs():
    for inputs, expected in ((None, "None"), ({"num_bits": 4}, "nvfp4")):
        config = {"quant_algo": "NVFP4", "config_groups": {"0": {"input_activations": inputs}}}
        entry = models.Plan.from_hf_config(config, with_linears("fc")).layers["fc"]
        assert (str(entry.scheme), str(entry.activations)) == ("nvfp4", expected)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_closest_target_wins_whatever_the_order_of_the_groups(order):
    """compressed-tensors prefers a layer's name to a regex, and a regex to its class."""
    targets = [("Linear", 4), ("re:.*attn.*", 2), ("attn.out", 8)]
    groups = {
        f"group_{place}": {
            "targets": [targets[index][0]],
            "weights": {"num_bits": targets[index][1], "type": "int", "strategy": "channel"},
        }
        for place, index in enumerate(order)
    }
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    elements = [scheme_of(config, name).element for name in ("mlp.up", "attn.q", "attn.out")]
    assert [db.info(element).bits for element in elements] == [4, 2, 8]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The large weight")
@pytest.mark.parametrize(
    "published",
    [
        {
            "quant_method": "modelopt",
            "quant_algo": "FP8",
            "ignore": ["language_model.model.layers.1*"],
        },
        {"quant_method": "fp8", "modules_to_not_convert": ["language_model.model.layers.1"]},
    ],
)
def test_a_skip_list_reaches_layers_that_transformers_names_wrongly_when_it_saves(published):
    config = transformers.AutoConfig.for_model(
        "kimi_k25", text_config={"num_hidden_layers": 2, "first_k_dense_replace": 0}
    )
    with torch.device("meta"):
        model = transformers.Kimi_K25ForConditionalGeneration(config)
    layers = models.Plan.from_hf_config(published, model).layers
    for leaf in "self_attn.o_proj", "mlp.experts.down_proj":
        first, second = (layers[f"model.language_model.layers.{n}.{leaf}"] for n in (0, 1))
        assert first.scheme is not None and second.scheme is None


def exempt(model, method="fp8", **options):
    recipe = HfQuantization(method, lambda names, classes: LayerConfig(), **options)
    return [
        name for name, choice in choices_for(recipe, Survey(model))[0].items() if choice["reason"]
    ]


def test_the_rule_gets_each_layers_names_and_classes_and_its_answer_is_the_choice():
    declared = LayerConfig("weights", "inputs", static=True, rotate=16, reason="why")
    choose = mock.Mock(return_value=declared)
    model = Function(None, conv=nn.Conv1d(1, 1, 1), stack=small_experts())
    chosen, _ = choices_for(HfQuantization("any", choose), Survey(model))
    assert chosen["conv"] == {
        "scheme": "weights",
        "activations": "inputs",
        "rotate": 16,
        "reason": "why",
    }
    asked = [
        (call.args[0][0], call.args[1][0], "Linear" in call.args[1]) for call in choose.mock_calls
    ]
    assert asked[::2] == [("conv", "Conv1d", False), ("stack.0.down_proj", "MixtralExperts", True)]


@pytest.mark.parametrize("method", ["FP8".lower(), "awq", "gptq"])
def test_only_fp8_leaves_out_what_the_model_keeps_in_float32(method):
    model = linears("a.wo", "a.wo_b", "head.fc", "q.lora")
    model._keep_in_fp32_modules, model._keep_in_fp32_modules_strict = ["wo"], ["head"]
    model.q.adapter_layer_names = ["lora"]
    assert exempt(model, method) == (["a.wo", "head.fc"] if method == "fp8" else []) + ["q.lora"]


def test_a_config_of_the_text_model_leaves_out_the_other_towers():
    model = linears("model.language_model.fc", "lm_head", "model.vision.fc")
    assert exempt(model, text_only=True) == ["model.vision.fc"]
    assert exempt(model) == exempt(linears("model.fc"), text_only=True) == []


def test_a_target_is_absent_unless_a_module_goes_by_its_name():
    targets = ["a.fc", "language_model.a", "norm", "a.experts.7.up", "b.experts.7.up", "fc"]
    model = linears("a.fc")
    model.norm = nn.LayerNorm(3)
    recipe = HfQuantization("any", lambda names, classes: LayerConfig(), targets=targets)
    assert choices_for(recipe, Survey(model))[1] == ["b.experts.7.up", "fc"]
