"""What vLLM refuses or misreads in a compressed-tensors checkpoint. .ci/vllm tests these rules."""

import re

import pytest
import torch
from checkpoint_cases import ALL_GPUS, failing_gpus, group_of
from families import mixture
from helpers import ROOT
from networks import llama

import dtype_bridge as db
from dtype_bridge import Scheme, checkpoints, models
from dtype_bridge.checkpoints.readers.exported import Matrix
from dtype_bridge.checkpoints.readers.vllm import (
    VLLM,
    Served,
    _cutting_failures,
    _fused_layer_failures,
    causes,
    caveats,
    experts_beside,
    is_served,
    notes_by_cause,
    pattern_for,
)
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.layouts.compressed_tensors import ConfigGroup

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def served(matrices, config=None, tensor_names=(), global_scales=None):
    """Takes each matrix as its scheme or group, its outputs and its inputs."""
    records = {}
    for name, (group, *sizes) in matrices.items():
        records[name] = Matrix(
            group if isinstance(group, ConfigGroup | None) else group_of(group), *sizes
        )
    return Served(records, config or {}, tensor_names, global_scales or {})


def cause_on_hopper(checkpoint, *tensor_parallel):
    return causes(checkpoint, (), *tensor_parallel)["h100"] or "runs"


@pytest.mark.parametrize(
    "module", ["a.moe", "a.moe.experts", "a.moe.input_linear", "a.moe.output_linear"]
)
def test_vllm_calls_every_stacks_module_experts(module):
    assert experts_beside(module) == "a.moe.experts"


def test_a_pattern_matches_a_module_and_its_children_under_any_prefix():
    pattern = re.compile(pattern_for("model.text.layers.1.experts").removeprefix("re:"))
    names = "layers.1.experts", "lm.layers.1.experts.0.w1", "layers.11.experts", "layers.1.experts2"
    assert [bool(pattern.match(name)) for name in names] == [True, True, False, False]


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"n": 1}, 1), ({"n": 0}, None), ({"n": -1}, None), ({"n": "4"}, None),
        ({"n": 3, "text_config": {"n": 5}}, 5), ({"n": 3, "text_config": None}, 3),
    ],
)  # fmt: skip
def test_a_size_is_the_text_models_and_positive(config, size):
    assert served({}, config).setting("n") == size


def test_language_models_and_multimodal_ones_are_served():
    configs = (
        {"architectures": ["LlamaForCausalLM"]},
        {"text_config": {}},
        {"architectures": ["BertModel"]},
    )
    assert [is_served(config) for config in configs] == [True, True, False]


TILES = group_of("fp8_block", "fp8_group")


@pytest.mark.parametrize(
    ("matrices", "cause"),
    [
        ({"w1": ("fp8", 8, 8), "w3": ("fp8", 8, 8), "w2": (None, 8, 8)}, "runs"),
        ({"w1": (None, 8, 8), "w3": (None, 8, 8)}, "runs"),
        ({"w1": ("fp8", 8, 8), "w3": (None, 8, 8)}, "fuses w1 and w3, so it needs one scheme"),
        ({"w1": ("int4_group", 8, 128), "w3": ("int4_group", 8, 128)}, "runs"),
        ({"query": (TILES, 384, 8), "key": (TILES, 128, 8), "value": (TILES, 100, 8)}, "runs"),
        (
            {"query": (TILES, 384, 8), "key": (TILES, 192, 8), "value": (TILES, 128, 8)},
            "whole blocks of 128 rows",
        ),
        ({"a.experts.0.w2": ("mxfp4", 8, 32), "b.experts.0.w2": (None, 8, 32)}, "runs"),
        (
            {"a.experts.0.w2": ("mxfp4", 8, 32), "a.experts.1.w2": (None, 8, 32)},
            "one scheme for all of a.experts",
        ),
    ],
)
def test_fused_layers_need_one_scheme_and_whole_blocks(matrices, cause):
    assert cause in cause_on_hopper(served(matrices))


def test_it_is_the_rows_of_a_block_that_count_for_fusing():
    tall = group_of(Scheme("e4m3", (48, 32)))
    assert not list(
        _fused_layer_failures(served({"w1": (tall, 48, 8), "w3": (tall, 8, 8)}).matrices)
    )


@pytest.mark.parametrize(
    ("scales", "cause"),
    [((2, 2, 2), "runs"), ((2, 2, 3), "theirs differ"), ((1, 2, 3), "theirs differ")],
)
def test_fused_layers_need_one_global_scale(scales, cause):
    by_layer = dict(zip(["q_proj", "k_proj", "v_proj"], scales, strict=True)) | {"o_proj": 7}
    assert cause in cause_on_hopper(served({}, global_scales=by_layer))


def test_a_rotated_layer_has_no_bias_and_is_on_one_gpu():
    matrices = {"a": (group_of("fp8", rotate=32), 8, 32), "b": ("fp8", 8, 32)}
    assert cause_on_hopper(served(matrices, tensor_names=["b.bias"])) == "runs"
    assert "has a bias: a. Give" in cause_on_hopper(
        served(matrices, tensor_names=["a.bias", "b.bias"])
    )
    for ranks in 2, 3:
        assert "no rotations under tensor" in cause_on_hopper(served(matrices), ranks)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "runs"),
    [
        (12, 3, 3, True), (12, 3, 6, True), (12, 6, 3, True), (12, 3, 4, False), (12, 6, 4, False),
        (12, 1, 5, False), (12, None, 4, True), (12, None, 24, False), (None, None, 7, True),
    ],
)  # fmt: skip
def test_heads_are_shared_out_and_key_heads_may_be_repeated(heads, kv_heads, ranks, runs):
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    refusal = f"cannot share {heads} heads, and {kv_heads or heads} for keys, among {ranks} GPUs."
    assert cause_on_hopper(served({}, config), ranks) == ("runs" if runs else f"{VLLM} {refusal}")


W4A8 = group_of("int4_group", "fp8_row")
TALL = Scheme("e4m3", (48, 32))


@pytest.mark.parametrize(
    ("name", "matrix", "ranks", "cause"),
    [
        ("m.o_proj", ("int4_group", 7, 768), 3, None),
        ("m.o_proj", ("int4_group", 768, 512), 3, "128 wide, and 512 / 3"),
        ("m.o_proj", ("int4_group", 768, 384), 2, "128 wide, and 384 / 2"),
        ("m.o_proj", ("int4_group", 7, 7), 1, None),
        ("m.o_proj", (Scheme("int4", 1), 7, 7), 3, "1 wide, and 7 / 3"),
        ("m.o_proj", ("int8_row", 7, 7), 3, None),
        ("m.o_proj", ("fp8", 7, 7), 3, None),
        ("m.o_proj", (TALL, 7, 96), 3, None),
        ("m.o_proj", (TALL, 7, 144), 3, "32 wide, and 144 / 3"),
        ("m.q_proj", (TALL, 144, 7), 3, None),
        ("m.q_proj", (TALL, 96, 7), 3, "48 wide, and 96 / 3"),
        ("m.q_proj", (TALL, 144, 7), 2, "48 wide, and 144 / 2"),
        ("m.q_proj", (TALL, 7, 7), 1, None),
        ("m.q_proj", ("int4_group", 7, 7), 3, None),
        ("m.q_proj", (TALL, 288, 7), 12, "48 wide, and 288 / 12"),
        ("m.k_proj", (TALL, 288, 7), 12, None),
        ("m.other", (TALL, 7, 7), 3, None),
        ("experts.0.w2", (W4A8, 7, 768), 3, None),
        ("experts.0.w2", (W4A8, 7, 384), 3, "256 wide, and 384 / 3"),
        ("experts.0.w1", (W4A8, 7, 256), 3, None),
        ("experts.0.w1", (W4A8, 7, 384), 1, "256 wide, and 384 / 1"),
        ("m.w2", (W4A8, 7, 384), 3, None),
        ("experts.0.w2", ("int4_group", 7, 384), 3, None),
    ],
    ids=str,
)
def test_each_gpus_part_of_a_layer_is_whole_groups_or_blocks(name, matrix, ranks, cause):
    matrices = {"first": ("fp8", 7, 7), name: matrix}
    found = list(_cutting_failures(served(matrices, {"num_key_value_heads": 6}), ranks))
    assert len(found) == (cause is not None)
    assert all(f"{name} to be a multiple of {cause} is not" in failure for failure in found)


def test_a_missing_kernel_comes_before_other_causes_and_a_named_gpu_last():
    checkpoint = served({"w1": (group_of("int8_row", "int8_row"), 8, 8), "w3": (None, 8, 8)})
    by_gpu = causes(checkpoint, [find_gpu("gb200")])
    assert list(by_gpu) == [*ALL_GPUS.split(), "gb200"]
    assert ["no int8 product" in cause for cause in by_gpu.values()] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("name", "scheme", "config", "gpus"),
    [
        ("fc", "nvfp4", {"dtype": "float16"}, ["b200"]), ("fc", "nvfp4", {"dtype": "float32"}, []),
        ("experts.0.w2", "int8_row", {"hidden_size": 128}, ["h100"]),
        ("experts.0.w2", "int8_row", {}, ["h100"]),
        ("experts.0.w2", "int8_row", {"hidden_size": 96}, ALL_GPUS.split()),
    ],
)  # fmt: skip
def test_the_configs_dtype_and_hidden_size_reach_the_kernels_rules(name, scheme, config, gpus):
    by_gpu = causes(served({name: (scheme, 8, 32)}, config))
    assert [gpu for gpu, cause in by_gpu.items() if cause] == gpus


def test_a_cause_names_its_gpus_unless_it_holds_on_all():
    assert notes_by_cause({"a": "X", "b": None, "c": "Y", "d": "X"}) == ["On a, d: X", "On c: Y"]
    assert notes_by_cause({"a": "X", "b": "X"}) == ["X"]


def test_embeddings_and_rotations_in_multimodal_models_depend_on_the_family():
    rotated = {"fc": (group_of("fp8", rotate=32), 8, 32)}
    assert not list(caveats(served(rotated))) + list(
        caveats(served({"fc": ("fp8", 8, 8)}, {"text_config": {}}))
    )
    for key in "text_config", "vision_config":
        (note,) = caveats(served(rotated, {key: {}}))
        assert "may then not find their rotations" in note
    (note,) = caveats(served({"wte": ("int8_row", 8, 8, "wte", True)}))
    assert "quantized embedding in some families" in note


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "gpus"), [("int8_row", "h100"), ("fp8_row", ALL_GPUS)])
def test_experts_have_rules_of_their_own(tmp_path, scheme, gpus):
    model = models.convert(mixture("Qwen3Moe").bfloat16(), scheme, skip=["self_attn", "lm_head"])
    checkpoints.save(model, tmp_path)
    assert failing_gpus(checkpoints.verify(tmp_path)) == gpus


@pytest.mark.slow
def test_what_fit_chooses_for_experts_starts_on_every_gpu(tmp_path):
    model, options = mixture("Mixtral").bfloat16(), {"skip": ["lm_head"]}
    budget = models.plan(model, "fp8_row", **options).nbytes * 1.1
    plan = models.fit(model, [torch.arange(64)[None]], budget, **options)
    assert plan.layers["model.layers.0.mlp.experts.down_proj"].scheme == db.Scheme("int8", 128)
    checkpoints.save(models.convert(model, plan), tmp_path)
    assert failing_gpus(checkpoints.verify(tmp_path)) == ""


@pytest.mark.slow
def test_the_docs_table_of_readers_is_what_verify_finds(tmp_path):
    page = (ROOT / "docs/checkpoints.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \| (?:`(\w+)` )?\| Reads \|(.*?)\|", page)
    assert len(rows) == 10
    for number, (scheme, inputs, gpus) in enumerate(rows):
        model = llama(num_hidden_layers=1).bfloat16()
        models.convert(model, scheme, activations=inputs or None)
        checkpoints.save(model, tmp_path / str(number))
        report = checkpoints.verify(tmp_path / str(number))
        assert (report.status, failing_gpus(report)) == ("right", gpus.strip().replace(",", ""))
