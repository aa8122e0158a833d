"""What we say of vLLM on each GPU. .ci/vllm holds these answers against vLLM itself."""

import re
import warnings

import pytest
import torch
from families import mixture
from helpers import ROOT
from networks import llama

import dtype_bridge as db
from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALL = "a100 l40s h100 b200 rtx5090"
BLACKWELL = "b200 rtx5090"


def failing(report):
    return " ".join(gpu for gpu, cause in report.gpus.items() if cause)


@pytest.mark.parametrize(
    ("scheme", "options", "gpus"),
    [
        ("fp8", {}, ""),
        ("fp8_row", {"activations": "fp8_row"}, ""),
        ("int8_row", {}, ""),
        ("fp8_block", {"activations": "fp8_group"}, ""),
        ("mxfp4", {"activations": "mxfp8"}, ""),
        (db.Scheme("uint4", 32, zero_point=True), {}, ""),
        ("int8_row", {"activations": "int8_row"}, BLACKWELL),
        ("mxfp8", {}, BLACKWELL),
        ("mxfp4", {}, f"h100 {BLACKWELL}"),
        ("mxfp4", {"activations": "mxfp4"}, "rtx5090"),
        ("int4_group", {"activations": "fp8_row"}, f"a100 l40s {BLACKWELL}"),
        (db.Scheme("e4m3", (64, 64)), {}, ALL),
        ("int8", {}, ALL),
        ("int8_row", {"activations": "int8"}, ALL),
        ("uint8", {"activations": "int8_row"}, ALL),
        ("nvfp4", {"activations": "fp8_row"}, ALL),
        ("nvfp4", {"share_fused": False}, ALL),
        ("fp8_row", {"skip": "k_proj"}, ALL),
    ],
    ids=str,
)
def test_save_warns_and_verify_names_the_gpus(tmp_path, scheme, options, gpus):
    model = models.convert(llama(num_hidden_layers=1).bfloat16(), scheme, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        checkpoints.save(model, tmp_path)
    assert any("vLLM" in str(warning.message) for warning in caught) == bool(gpus)
    report = checkpoints.verify(tmp_path)
    assert failing(report) == gpus
    assert report.status == ("wrong" if gpus == ALL else "right")


@pytest.mark.parametrize(
    ("scheme", "gpus"),
    [("int8_row", "h100"), ("int4_group", ""), ("mxfp4", ""), ("mxfp8", "b200"), ("fp8_row", ALL)],
)
def test_experts_have_rules_of_their_own(tmp_path, scheme, gpus):
    model = models.convert(mixture("Qwen3Moe").bfloat16(), scheme, skip=["self_attn", "lm_head"])
    checkpoints.save(model, tmp_path)
    assert failing(checkpoints.verify(tmp_path)) == gpus


@pytest.mark.parametrize(
    ("scheme", "gpus"), [("nvfp4", "b200"), ("mxfp8", f"a100 l40s {BLACKWELL}")]
)
def test_some_kernels_lack_float16(tmp_path, scheme, gpus):
    checkpoints.save(models.convert(llama(num_hidden_layers=1).half(), scheme), tmp_path)
    report = checkpoints.verify(tmp_path)
    assert failing(report) == gpus and "--dtype bfloat16" in report.gpus[gpus.split()[0]]


def test_a_named_gpu_is_the_gate(tmp_path):
    checkpoints.save(models.convert(llama(num_hidden_layers=1).bfloat16(), "W8A8"), tmp_path)
    assert checkpoints.verify(tmp_path, "NVIDIA H100").status == "right"
    report = checkpoints.verify(tmp_path, gpu="gb200")
    assert report.status == "wrong" and "no int8 product on Blackwell" in report.cause
    assert list(report.gpus) == [*ALL.split(), "gb200"]
    with pytest.raises(db.ArgumentError, match="Unknown GPU"):
        checkpoints.verify(tmp_path, "h101")
    with pytest.raises(db.ArgumentError, match="number of GPUs"):
        checkpoints.verify(tmp_path, tensor_parallel=0)


@pytest.mark.parametrize(
    ("scheme", "ranks", "cause"),
    [
        ("int4_group", 2, "o_proj to be a multiple of 128 wide, and 128 / 2"),
        (db.Scheme("int4", 64), 2, None),
        ("fp8_block", 2, "multiple of 128"),
        ("fp8_row", 4, None),
        ("fp8_row", 3, "4 heads"),
    ],
    ids=str,
)
def test_tensor_parallelism_must_not_split_a_group(tmp_path, scheme, ranks, cause):
    checkpoints.save(models.convert(llama(num_hidden_layers=1).bfloat16(), scheme), tmp_path)
    assert checkpoints.verify(tmp_path).status == "right"
    report = checkpoints.verify(tmp_path, tensor_parallel=ranks)
    assert (report.cause is None) if cause is None else (cause in report.cause)


def test_what_fit_chooses_for_experts_starts_on_every_gpu(tmp_path):
    model, options = mixture("Mixtral").bfloat16(), {"skip": ["lm_head"]}
    budget = models.plan(model, "fp8_row", **options).nbytes * 1.1
    plan = models.fit(model, [torch.arange(64)[None]], budget, **options)
    assert plan.layers["model.layers.0.mlp.experts.down_proj"].scheme == db.Scheme("int8", 128)
    checkpoints.save(models.convert(model, plan), tmp_path)
    assert failing(checkpoints.verify(tmp_path)) == ""


def test_a_gpu_is_no_gate_where_the_rules_are_not_known(tmp_path):
    import transformers as tf

    config = tf.BertConfig(
        hidden_size=32,
        num_attention_heads=2,
        num_hidden_layers=1,
        intermediate_size=32,
        vocab_size=64,
    )
    checkpoints.save(models.convert(tf.BertModel(config), "int8_row"), tmp_path)
    report = checkpoints.verify(tmp_path, "h100")
    assert (report.status, report.gpus) == ("unknown", {})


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
        assert (report.status, failing(report)) == ("right", gpus.strip().replace(",", ""))
