"""Applies the known rules of vLLM and transformers to a checkpoint that is already written."""

import json
import warnings

import pytest
import torch
from checkpoint_cases import (
    ALL_GPUS,
    BLACKWELL,
    add_files,
    failing_gpus,
    gpt2,
    group_of,
    saved,
    small_mixtral,
    source_in,
)
from families import mixture
from files import fp8
from networks import llama

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import verify
from dtype_bridge.checkpoints.readers.exported import Matrix
from dtype_bridge.checkpoints.serving import (
    _matrices,
    _wrongly_declared,
    causes_by_gpu,
    causes_in,
    misread_by_transformers,
)
from dtype_bridge.graphs.gpus import find_gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CAUSAL = ["ToyForCausalLM"]


def compressed(weights, **block):
    return {"config_groups": {"a": {"targets": "Linear", "weights": weights}}} | block


def test_each_matrix_has_the_configs_group_or_its_own_scheme_and_a_conv1d_is_turned(tmp_path):
    tensors = {
        "a.bias": torch.ones(3, 5),
        "b.weight": torch.ones(3),
        "c.weight": torch.ones(2, 3, 5),
        "plain.weight": torch.ones(3, 5),
    }
    for name in "fc", "own", "conv1d":
        tensors |= {f"{name}.weight": fp8(3, 5), f"{name}.weight_scale": torch.ones(1)}
    add_files(tmp_path, "dtype_bridge.json", text='{"version": 4, "conv1d": ["conv1d.weight"]}')
    block = compressed({"type": "float"}, ignore=["own", "conv1d"])
    block["config_groups"]["a"]["input_activations"] = {"type": "float"}
    assert _matrices(source_in(tmp_path, tensors, quantization_config=block).checkpoint) == {
        "fc": Matrix(group_of("fp8", "fp8", True), 3, 5),
        "own": Matrix(group_of("fp8"), 3, 5),
        "conv1d": Matrix(group_of("fp8"), 5, 3),
        "plain": Matrix(None, 3, 5),
    }


@pytest.mark.parametrize(
    ("config", "is_known"),
    [({"architectures": CAUSAL}, True), ({"architectures": ["Toy"]}, False),
     ({"architectures": CAUSAL, "quantization_config": {"quant_method": "fp8"}}, False),
     ({"architectures": CAUSAL, "quantization_config": {"quant_method": "awq"}}, False),
     ({"architectures": CAUSAL, "quantization_config": compressed({"type": "float"})}, True)],
)  # fmt: skip
def test_the_rules_are_known_for_language_models_that_are_plain_or_compressed(
    tmp_path, config, is_known
):
    source = source_in(tmp_path, {"fc.weight": torch.ones(3, 5)}, **config)
    assert causes_by_gpu(source) == (dict.fromkeys(ALL_GPUS.split()) if is_known else {})
    assert misread_by_transformers(source) is None


def test_a_folder_is_judged_for_its_ranks_and_gpus_and_a_pipeline_not_at_all(tmp_path):
    source = source_in(tmp_path, {"a": torch.ones(1)}, architectures=CAUSAL, num_attention_heads=3)
    assert not any(causes_by_gpu(source).values())
    assert "among 2 GPUs" in causes_in(tmp_path, [find_gpu("gb200")], 2)["gb200"]
    add_files(tmp_path, "model_index.json")
    assert causes_in(tmp_path, [], 2) == {}


def test_routers_and_stacks_must_be_ignored_but_not_embeddings_or_norms(tmp_path):
    model = small_mixtral()
    tensors = dict.fromkeys(checkpoints.open(saved(model, tmp_path))) | dict(model.state_dict())
    source = source_in(
        tmp_path,
        tensors,
        quantization_config=compressed({"type": "float"}, ignore=["re:.*attn", "lm_head"]),
    )
    wrong = [
        f"model.layers.0.mlp.{name}"
        for name in ("experts.down_proj", "experts.gate_up_proj", "gate.weight")
    ]
    assert list(_wrongly_declared(source)) == wrong
    assert all(
        cause.startswith(f"{wrong[0]} is not quantized") for cause in causes_by_gpu(source).values()
    )


@pytest.mark.parametrize(
    ("make", "scheme", "part"),
    [
        (small_mixtral, "int8_row", None), (small_mixtral, "nvfp4", "nvfp4 experts"),
        (gpt2, "fp8", "quantized Conv1D layers"),
        (lambda: mixture("GraniteMoe"), "fp8", "this family's experts once they are quantized"),
        (small_mixtral, None, None),
    ],
)  # fmt: skip
def test_what_transformers_misreads_is_found_in_a_written_folder(tmp_path, make, scheme, part):
    checkpoints.save(models.convert(make(), scheme) if scheme else make(), tmp_path, for_vllm=True)
    assert misread_by_transformers(source_in(tmp_path)) == part


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "options", "gpus"),
    [
        ("fp8_block", {"activations": "fp8_group"}, ""),
        (db.Scheme("uint4", 32, zero_point=True), {}, ""),
        ("mxfp4", {}, f"h100 {BLACKWELL}"),
        ("nvfp4", {"share_fused": False}, ALL_GPUS),
        ("fp8_row", {"skip": "k_proj"}, ALL_GPUS),
    ],
    ids=str,
)
def test_save_warns_and_verify_names_the_gpus(tmp_path, scheme, options, gpus):
    model = models.convert(llama(num_hidden_layers=1).bfloat16(), scheme, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        checkpoints.save(model, tmp_path)
    assert any("vLLM" in str(warning.message) for warning in caught) == bool(gpus)
    report = checkpoints.verify(tmp_path)
    assert failing_gpus(report) == gpus
    assert report.status == ("wrong" if gpus == ALL_GPUS else "right")
