"""Applies the known rules of vLLM and transformers to a checkpoint that is already written."""

import json
import warnings

import pytest
from checkpoint_cases import ALL_GPUS, BLACKWELL, converted, failing_gpus
from families import mixture
from networks import llama

import dtype_bridge as db
from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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


def test_a_folder_from_elsewhere_that_it_misreads_is_not_called_right(tmp_path):
    out = converted(llama(), tmp_path, "int8_row", rotate=32)
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["quantization_status"] = "compressed"
    (out / "config.json").write_text(json.dumps(config))
    assert "misreads rotated layers" in checkpoints.verify(out).cause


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
        (db.Scheme("e4m3", (64, 64)), {}, ALL_GPUS),
        ("int8", {}, ALL_GPUS),
        ("int8_row", {"activations": "int8"}, ALL_GPUS),
        ("uint8", {"activations": "int8_row"}, ALL_GPUS),
        ("nvfp4", {"activations": "fp8_row"}, ALL_GPUS),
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
