"""What vLLM refuses or misreads in a compressed-tensors checkpoint. .ci/vllm tests these rules."""

import re

import pytest
import torch
from checkpoint_cases import ALL_GPUS, BLACKWELL, failing_gpus
from families import mixture
from helpers import ROOT
from networks import llama

import dtype_bridge as db
from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("scheme", "gpus"),
    [
        ("int8_row", "h100"),
        ("int4_group", ""),
        ("mxfp4", ""),
        ("mxfp8", "b200"),
        ("fp8_row", ALL_GPUS),
    ],
)
def test_experts_have_rules_of_their_own(tmp_path, scheme, gpus):
    model = models.convert(mixture("Qwen3Moe").bfloat16(), scheme, skip=["self_attn", "lm_head"])
    checkpoints.save(model, tmp_path)
    assert failing_gpus(checkpoints.verify(tmp_path)) == gpus


@pytest.mark.parametrize(
    ("scheme", "gpus"), [("nvfp4", "b200"), ("mxfp8", f"a100 l40s {BLACKWELL}")]
)
def test_some_kernels_lack_float16(tmp_path, scheme, gpus):
    checkpoints.save(models.convert(llama(num_hidden_layers=1).half(), scheme), tmp_path)
    report = checkpoints.verify(tmp_path)
    assert failing_gpus(report) == gpus and "--dtype bfloat16" in report.gpus[gpus.split()[0]]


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
