"""Loads a checkpoint with the library that it is for, and compares that model with ours."""

import dataclasses
import json
import math
from unittest.mock import Mock

import diffusers
import peft
import pytest
import torch
import transformers as tf
from checkpoint_cases import (
    ALL_GPUS,
    add_files,
    bert,
    converted,
    saved,
    small_llama,
    source_in,
    t5,
    tiny_whisper,
)
from files import fp8, written
from networks import llama, mlp
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import ArgumentError, checkpoints, models
from dtype_bridge.checkpoints import CheckpointError, jobs, serving, verification, verify
from dtype_bridge.checkpoints.verification import (
    Verification,
    _inputs_for,
    _judged,
    _sqnr,
    checked_deployment,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("other", "decibels"),
    [
        ([3.0, 3.0], 14.0),
        ([0.0, 2.0], 2.8),
        ([3.0, 4.0], 200),
        ([math.nan, 4.0], -200),
        ([math.inf, 4.0], -200),
    ],
)
def test_the_sqnr_is_rounded_and_always_finite(other, decibels):
    assert _sqnr(torch.tensor([3.0, 4.0]), torch.tensor(other)) == decibels  # 25 / 1 and 25 / 13.


@pytest.mark.parametrize(
    ("findings", "cause"),
    [
        ({"unused": ("a",)}, None),
        ({"weights_sqnr": 30, "outputs_sqnr": 3}, None),
        ({"weights_sqnr": 29.9, "outputs_sqnr": 2}, "the weights differ from ours."),
        ({"weights_sqnr": 31, "outputs_sqnr": 2.9}, "the outputs differ from ours."),
        ({"missing": ("a", "b"), "unexpected": ("c",)}, "a is missing."),
        ({"unexpected": ("c", "d"), "weights_sqnr": 0}, "c is unexpected."),
    ],
)
def test_the_first_bad_finding_makes_it_wrong(findings, cause):
    judged = _judged(Verification("right", **findings))
    assert (judged.status, judged.cause) == ("wrong" if cause else "right", cause)


def test_a_report_has_a_row_for_each_finding_and_gpu():
    gpus = {"a": "it fails.", "b": None, "c": "it fails.", "d": "it is slow."}
    report = Verification(
        "wrong", "so it is.", "vLLM", tuple("wxyz"), weights_sqnr=41.26, job="encode", gpus=gpus
    )
    assert str(report).splitlines() == [
        "loader              vLLM",
        "missing tensors     4 w x y",
        "unexpected tensors  0",
        "unused tensors      0",
        "weights agree to    41.3 dB",
        "outputs agree to    not compared",
        "job                 encode",
        "vLLM on a           it fails.",
        "vLLM on b           runs",
        "vLLM on c           as on a",
        "vLLM on d           it is slow.",
        "It is wrong: so it is.",
    ]
    assert str(Verification("right")).endswith("none is known\nIt is right.")
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.status = "right"


@pytest.mark.parametrize("count", [0, -1, True, 2.0])
def test_tensor_parallel_is_a_positive_int(count):
    assert checked_deployment(None, 1) is None and checked_deployment("H100", 3).name == "h100"
    with pytest.raises(ArgumentError, match="a number of GPUs"):
        checked_deployment(None, count)


def test_a_missing_folder_is_an_error_an_empty_one_wrong_and_a_strange_one_unknown(tmp_path):
    with pytest.raises(CheckpointError, match="There is no file or folder"):
        verify(tmp_path / "absent")
    assert verify(tmp_path).status == "wrong" and "holds no .safetensors" in verify(tmp_path).cause
    assert verify(saved(mlp(), tmp_path), "h100") == Verification(
        "unknown", "transformers does not know this model.", "transformers"
    )


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [("right", "unknown", "unknown"), ("unknown", "wrong", "wrong"), ("wrong", "right", "wrong")],
)
def test_a_pipeline_is_as_bad_as_its_worst_part(tmp_path, monkeypatch, first, second, status):
    add_files(tmp_path, "model_index.json")
    saved(mlp(), tmp_path / "unet"), saved(mlp(), tmp_path / "unet_2")
    monkeypatch.setattr(
        verification, "_in_library", Mock(side_effect=[Verification(first), Verification(second)])
    )
    assert verify(tmp_path).status == status


@pytest.mark.parametrize(
    ("gpus", "options", "status", "cause"),
    [
        ({"a100": "A", "h100": "H"}, {}, "wrong", "A"),
        ({"a100": None, "h100": "H"}, {}, "right", None),
        ({"a100": None, "h100": "H"}, {"gpu": "h100"}, "wrong", "H"),
        ({"a100": None, "h100": "H"}, {"gpu": "a100", "tensor_parallel": 2}, "right", None),
        ({}, {}, "right", None),
        ({}, {"tensor_parallel": 2}, "unknown", "vLLM's rules"),
        ({}, {"tensor_parallel": 3}, "unknown", "vLLM's rules"),
        ({}, {"gpu": "a100"}, "unknown", "vLLM's rules"),
    ],
)
def test_vllm_makes_it_wrong_on_the_named_gpu_or_on_all(
    tmp_path, monkeypatch, gpus, options, status, cause
):
    monkeypatch.setattr(serving, "causes_by_gpu", lambda *_: gpus)
    monkeypatch.setattr(verification, "_in_library", lambda _: Verification("right"))
    report = verify(written(tmp_path, {"a": torch.ones(1)}), **options)
    assert (report.status, report.gpus, report.cause and report.cause[:12]) == (status, gpus, cause)


def test_tensors_that_the_model_lacks_are_unused_and_not_unexpected(tmp_path):
    extra = {"mtp.fc.weight": fp8(3, 5), "mtp.fc.weight_scale": torch.ones(1)}
    source_in(saved(small_llama(), tmp_path, "fp8"), extra)
    report = verify(tmp_path)
    assert (report.status, report.unused, report.job) == ("right", tuple(extra), "generate")
    assert min(report.weights_sqnr, report.outputs_sqnr) > 100


def test_a_weight_that_the_library_reads_otherwise_makes_it_wrong(tmp_path, monkeypatch):
    def doubled(folder):
        model = checkpoints.from_pretrained(folder)
        model.model.norm.weight.data *= 2
        return model

    monkeypatch.setattr(verification, "from_pretrained", doubled)
    report = verify(saved(small_llama().half(), tmp_path))
    assert (report.cause, report.weights_sqnr, report.outputs_sqnr) == (
        "the weights differ from ours.",
        6.0,
        6.0,
    )


@pytest.mark.parametrize(
    ("block", "status"), [(None, "wrong"), ({"quant_method": "fp8"}, "unknown")]
)
def test_a_library_that_fails_is_evidence_only_in_a_layout_that_we_write(
    tmp_path, monkeypatch, block, status
):
    source_in(saved(small_llama(), tmp_path), quantization_config=block)
    monkeypatch.setattr(tf.LlamaForCausalLM, "from_pretrained", Mock(side_effect=KeyError(3)))
    report = verify(tmp_path)
    assert (report.status, report.cause) == (status, "transformers fails with KeyError: 3")


def test_a_folder_that_makes_transformers_raise_is_unknown(tmp_path):
    report = verify(saved(small_llama(), tmp_path, "int8_row", rotate=32))
    assert report.status == "unknown" and report.cause.startswith("the folder makes")
    block = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    source_in(tmp_path, quantization_config=block | {"quantization_status": "compressed"})
    assert verify(tmp_path).cause.startswith("transformers misreads rotated")


def test_a_model_that_wants_other_inputs_has_no_job_but_our_own_errors_count(monkeypatch):
    monkeypatch.setattr(jobs, "sample_inputs", Mock(side_effect=[TypeError, CheckpointError]))
    assert _inputs_for(None) is None
    with pytest.raises(CheckpointError):
        _inputs_for(None)


@pytest.mark.parametrize(
    ("scheme", "loader"), [(None, "diffusers"), ("fp8", "checkpoints.from_pretrained")]
)
def test_diffusers_judges_only_a_plain_model(tmp_path, scheme, loader):
    report = verify(saved(diffusers.AutoencoderKL(block_out_channels=[32]), tmp_path, scheme))
    assert (report.status, report.loader, report.job) == ("right", loader, None)


@pytest.mark.parametrize("name", ["default", "sql"])
def test_only_the_default_adapter_is_applied_as_in_transformers(tmp_path, name):
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    report = verify(saved(peft.get_peft_model(small_llama(), config, name), tmp_path))
    assert report.status == "right" and report.outputs_sqnr > 100


FOUR_HEADS = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}

TEXT = FOUR_HEADS | {"vocab_size": 128}


def tiny_llava():
    vision = tf.CLIPVisionConfig(**FOUR_HEADS, image_size=32, patch_size=16)
    config = tf.LlavaConfig(
        vision_config=vision, text_config=tf.LlamaConfig(**TEXT), image_token_index=127
    )
    return tf.LlavaForConditionalGeneration(config)


def tiny_t5():
    config = tf.T5Config(d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4, vocab_size=128)
    return tf.T5ForConditionalGeneration(config)


MODELS = {
    "llava": (tiny_llava, ["vision_tower", "multi_modal_projector"]),
    "t5": (tiny_t5, []),
    "neox": (lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**TEXT)), ["dense_4h_to_h"]),
    "bert": (lambda: tf.BertForMaskedLM(tf.BertConfig(**TEXT)), []),
    "biogpt": (lambda: tf.BioGptForCausalLM(tf.BioGptConfig(**TEXT)), []),
    "vit": (
        lambda: tf.ViTForImageClassification(tf.ViTConfig(**FOUR_HEADS, image_size=32)),
        ["attention", "patch_embeddings"],
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*written unquantized")
@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("llava", "nvfp4"),
        ("t5", "int8_row"),
        ("neox", "nvfp4"),
        ("bert", "nvfp4"),
        ("biogpt", "int8_row"),
        ("vit", "int8_row"),
    ],
)
def test_transformers_loads_what_save_and_convert_write(tmp_path, name, scheme):
    make, skip = MODELS[name]
    (model := make().eval()).save_pretrained(tmp_path / "source")
    checkpoints.convert(tmp_path / "source", tmp_path / "converted", scheme, skip)
    checkpoints.save(models.convert(model, scheme, skip=skip), tmp_path / "saved")
    for folder in ("converted", "saved"):
        report = verify(tmp_path / folder)
        assert report.status == "right" and report.outputs_sqnr > 35, report
        assert checkpoints.open(tmp_path / folder)._quantized
    loaded = models.restore(checkpoints.from_pretrained(tmp_path / "saved"))
    assert_close(loaded.state_dict(), models.restore(model).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_verification_notices_a_checkpoint_that_transformers_misreads(tmp_path):
    checkpoints.save(models.convert(llama(), "fp8_row"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["ignore"].append("re:.*o_proj")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "o_proj.weight_scale is unexpected" in verify(tmp_path).cause


@pytest.mark.slow
@pytest.mark.parametrize("make", [t5, tiny_whisper, bert])
def test_verify_notices_a_folder_that_fails_at_its_job(tmp_path, make):
    out = converted(make(), tmp_path, "W8A8")
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]["dequantize"]
    (out / "config.json").write_text(json.dumps(config))
    assert "transformers fails with" in checkpoints.verify(out).cause


@pytest.mark.slow
def test_a_named_gpu_is_the_gate(tmp_path):
    checkpoints.save(models.convert(llama(num_hidden_layers=1).bfloat16(), "W8A8"), tmp_path)
    assert checkpoints.verify(tmp_path, "NVIDIA H100").status == "right"
    report = checkpoints.verify(tmp_path, gpu="gb200")
    assert report.status == "wrong" and "no int8 product on Blackwell" in report.cause
    assert list(report.gpus) == [*ALL_GPUS.split(), "gb200"]
    with pytest.raises(db.ArgumentError, match="Unknown GPU"):
        checkpoints.verify(tmp_path, "h101")
    with pytest.raises(db.ArgumentError, match="number of GPUs"):
        checkpoints.verify(tmp_path, tensor_parallel=0)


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
