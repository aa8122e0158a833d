"""open: a checkpoint as a lazy mapping."""

import json
import os

import pytest
import torch
from checkpoint_cases import FP8_CONFIG, add_files, recorded_warnings, saved
from files import fp4, fp8, written
from helpers import ROOT
from scipy.linalg import hadamard
from torch import nn
from torch.testing import assert_close

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError, reader
from dtype_bridge.checkpoints.reader import Checkpoint, high_precision_dtype, own_dtype
from dtype_bridge.layouts.compressed_tensors import transform_config

ONE = torch.ones(1)


def fp8_layer(stem="fc", rows=3):
    return {f"{stem}.weight": fp8(rows, 32), f"{stem}.weight_scale": torch.tensor(2.0)}


def add_notes(folder, **notes):
    (folder / "dtype_bridge.json").write_text(json.dumps({"version": 4} | notes))


def test_a_checkpoint_is_a_sorted_mapping_of_the_models_names(tmp_path):
    tensors = fp8_layer() | {"z": torch.arange(3), "a": ONE, "scaled_fp8": fp8(2)}
    with checkpoints.open(written(tmp_path, tensors)) as checkpoint:
        assert list(checkpoint) == ["a", "fc.weight", "z"] and checkpoint.config == {}
        assert repr(checkpoint) == f"Checkpoint('{tmp_path}', 3 tensors)"
        assert "z" in checkpoint and "fc.weight_scale" not in checkpoint
        assert checkpoint.get("fc.weight_scale") is None and checkpoint["z"].tolist() == [0, 1, 2]
        assert_close(checkpoint["fc.weight"].dequantize(), tensors["fc.weight"].bfloat16() * 2)
        assert checkpoint.describe("fc.weight").data.is_meta and checkpoint.describe("z").is_meta
    assert checkpoint._shards._handle is None


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float16", torch.float16),
        (torch.float32, torch.float32),
        ("int8", None),
        ("auto", None),
        (None, None),
    ],
)
def test_only_a_wide_float_is_a_high_precision_dtype(name, dtype):
    assert high_precision_dtype(name) == dtype


@pytest.mark.parametrize(
    ("config", "noted", "of_weights", "of_model"),
    [
        ({"dtype": "float16", "torch_dtype": "float32"}, "float32", torch.float16, torch.float16),
        ({"torch_dtype": "float32"}, None, torch.float32, torch.float32),
        ({"other": 1}, "float16", torch.float16, torch.float64),
        ({}, None, torch.bfloat16, torch.float64),
    ],
)
def test_the_dtype_is_the_configs_or_the_noted_one_and_a_models_may_be_its_first_tensors(
    tmp_path, config, noted, of_weights, of_model
):
    add_notes(tmp_path, dtype=noted)
    add_files(tmp_path, "config.json", text=json.dumps(config))
    tensors = fp8_layer("a") | {"b": torch.tensor(1.0), "c": ONE.int(), "d": ONE.double(), "e": ONE}
    checkpoint = checkpoints.open(written(tmp_path, tensors))
    assert (checkpoint["a.weight"].dtype, own_dtype(checkpoint)) == (of_weights, of_model)
    assert own_dtype(checkpoints.open(written(tmp_path, fp8_layer()))) == of_weights


@pytest.mark.parametrize("version", [0, 1, 2, 3, 4, 5, None])
def test_versions_1_to_4_are_read(tmp_path, version):
    add_notes(written(tmp_path, {"a": ONE}), version=version)
    if version in (1, 2, 3, 4):
        assert len(checkpoints.open(tmp_path)) == 1
    else:
        with pytest.raises(CheckpointError, match=f"has version {version}. Upgrade"):
            checkpoints.open(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "dtype_bridge.json", "hf_quant_config.json"])
def test_a_config_that_is_a_broken_link_is_not_taken_for_absent(tmp_path, name):
    (written(tmp_path, {"a": ONE}) / name).symlink_to("gone")
    with pytest.raises(CheckpointError, match="broken link"):
        checkpoints.open(tmp_path / "model.safetensors")


@pytest.mark.parametrize("evidence", [{"scaled_fp8": fp8(2)}, fp8_layer("other")])
def test_fp8_with_no_scale_is_refused_only_beside_signs_of_quantization(tmp_path, evidence):
    assert (
        checkpoints.open(written(tmp_path, {"fc.weight": fp8(2, 2)}))["fc.weight"].dtype
        == torch.float8_e4m3fn
    )
    with pytest.raises(CheckpointError, match="fc.weight is part of a quantized weight"):
        checkpoints.open(written(tmp_path, {"fc.weight": fp8(2, 2)} | evidence))


@pytest.mark.parametrize(
    ("weights", "shape", "count"),
    [
        ({"type": "float"}, (3, 32), 0), ({"type": "int"}, (3, 32), 1),
        ({"type": "int", "strategy": "channel"}, (3, 32), 1), ({"type": "int"}, (2, 3, 32), 0),
        (None, (3, 32), 0),
    ],
)  # fmt: skip
def test_one_warning_says_that_the_config_disagrees_with_a_matrix(tmp_path, weights, shape, count):
    tensors = fp8_layer("a") | {"b.weight": fp8(*shape), "b.weight_scale": ONE}
    tensors |= {"c.weight": fp8(*shape), "c.weight_scale": ONE.clone()}
    written(
        tmp_path, tensors, {"config_groups": {"g": {"targets": ["b", "c"], "weights": weights}}}
    )
    with recorded_warnings() as caught:
        checkpoints.open(tmp_path)
    assert [warning.filename for warning in caught] == [__file__] * count


def test_a_config_with_other_blocks_disagrees_too(tmp_path):
    tensors = {"weight": fp8(3, 32), "weight_scale": torch.ones(3, 1)}
    with pytest.warns(UserWarning, match="is fp8, but its tensors are fp8_row"):
        checkpoints.open(written(tmp_path, tensors, {"quant_method": "fp8"}))


def test_open_undoes_rotations_and_a_loader_keeps_those_of_quantized_weights(tmp_path):
    matrix = torch.tensor(hadamard(32)).float()
    rotation = matrix / 32**0.5
    tensors = (
        fp8_layer("m.a")
        | fp8_layer("m.b", 5)
        | {"m.plain.weight": torch.randn(3, 32), "other.weight": torch.randn(3, 32)}
    )
    tensors |= {
        f"{layer}.hadamard32_input.weight": matrix.clone()
        for layer in ("m.a", "m.plain", "m.norm", "other")
    }
    tensors |= {"m.norm.weight": torch.randn(32)}
    transforms = transform_config({32: ["m.a", "m.b", "m.plain", "m.norm"]})
    written(tmp_path, tensors, {"config_groups": {}, "transform_config": transforms})
    with pytest.warns(
        UserWarning,
        match="2 weights are read dequantized, such as m.a.weight: it is stored rotated",
    ) as caught:
        opened = checkpoints.open(tmp_path)
    assert caught[0].filename == __file__
    assert [name for name in opened if "hadamard" in name] == ["other.hadamard32_input.weight"]
    assert_close(opened["m.a.weight"], (2 * tensors["m.a.weight"].float() @ rotation).bfloat16())
    for_loading = Checkpoint(tmp_path)
    assert torch.equal(for_loading["m.a.weight"].dequantize(), 2 * tensors["m.a.weight"].bfloat16())
    assert_close(for_loading["m.plain.weight"], tensors["m.plain.weight"] @ rotation)
    for name in "m.norm.weight", "other.weight":
        assert torch.equal(opened[name], tensors[name])


@pytest.mark.parametrize(
    ("noted", "is_used"), [(7.0, True), (6.0, False), (8.0, False), (7, False), (None, False)]
)
def test_a_noted_global_scale_is_used_only_if_the_stored_one_is_its_reciprocal(
    tmp_path, noted, is_used
):
    divisor = 1 / torch.tensor([7.0])
    assert 1 / divisor != 7
    add_notes(tmp_path, global_scales={"weight": noted})
    written(
        tmp_path,
        {"weight_packed": fp4(2, 8)[0], "weight_scale": fp8(2, 1), "weight_global_scale": divisor},
    )
    assert checkpoints.open(tmp_path)["weight"].global_scale == (7 if is_used else 1 / divisor)


@pytest.mark.parametrize(
    ("nbytes", "message"), [(512, "words are not"), (513, "too long to be a shape")]
)
def test_a_stored_shape_has_at_most_512_bytes(tmp_path, nbytes, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoints.open(
            written(tmp_path, PACKED | {"weight_shape": torch.ones(nbytes, dtype=torch.uint8)})
        )


def test_a_convolution_is_read_by_our_notes(tmp_path):
    model = models.convert(nn.Conv1d(3, 5, 2), "int8_row")
    assert torch.equal(
        checkpoints.open(saved(model, tmp_path))["weight"].dequantize(), model.weight
    )


def test_a_file_that_changes_while_the_config_is_read_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(
        reader, "find_block", lambda folder: os.utime(folder / "model.safetensors", (0, 0))
    )
    with pytest.raises(CheckpointError, match="has changed"):
        checkpoints.open(written(tmp_path, {"a": ONE}))


PACKED = {"weight_packed": torch.ones(4, 2, dtype=torch.int32), "weight_scale": torch.ones(4, 1)}


def test_the_tensors_decide_over_the_config(tmp_path):
    tensors = {"weight_packed": fp4(8, 16)[0], "weight_scale": torch.ones(8, 1, dtype=torch.uint8)}
    with pytest.warns(UserWarning, match="is fp8_block, but its tensors are mxfp4"):
        assert (
            checkpoints.open(written(tmp_path, tensors, FP8_CONFIG))["weight"].scheme.name
            == "mxfp4"
        )


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"fc.weight": fp8(4, 4)}, FP8_CONFIG, "fc.weight .* scale or data is missing"),
        ({"fc.weight_scale": torch.ones(1)}, None, "fc.weight_scale .* missing"),
        ({"weight_packed": fp4(4, 8)[0], "weight_scale": fp8(4, 1)}, None, "no global scale"),
        (
            {"weight": fp8(256, 256), "weight_scale_inv": torch.ones(4, 4)},
            FP8_CONFIG,
            "config's blocks",
        ),
        ({"weight": fp8(8, 8), "weight_scale": torch.ones(9, 9)}, None, "no block size"),
        ({"weight": fp8(8, 8), "weight_scale": torch.ones(0)}, None, "no block size"),
        ({"weight": fp8(8), "weight_scale": torch.ones(1)}, None, "cannot have shape"),
        (PACKED | {"weight_shape": torch.tensor([2**40, 2**40])}, None, "words are not"),
        (PACKED | {"weight_shape": torch.ones(999)}, None, "weight_shape"),
        (
            PACKED | {"weight_shape": torch.tensor([4, 8]), "weight_g_idx": torch.ones(8)},
            None,
            "reorders",
        ),
        ({"weight": torch.ones(1)}, {"quant_method": "hqq"}, "'hqq' is not supported"),
        ({"a.weight": torch.ones(4, 4, dtype=torch.int8)}, None, "a.weight .* scale or data"),
        ({"a.weight": fp8(4, 4), "a.my_scale": torch.ones(1)}, None, "layout is unknown"),
        ({"e.up_proj": fp8(2, 4, 4), "e.up_proj_scale": torch.ones(2)}, None, "layout is unknown"),
        ({"a.weight": fp4(8, 1)[0], "a.weight.absmax": torch.ones(1)}, None, "bitsandbytes"),
        ({"a.qweight": torch.ones(4, 4, dtype=torch.int32)}, None, "GPTQ or AWQ"),
    ],
)
def test_broken_layers_are_refused_on_opening(tmp_path, tensors, config, message):
    with pytest.raises(checkpoints.CheckpointError, match=message):
        checkpoints.open(written(tmp_path, tensors, config))


def test_what_version_1_stored_still_opens():
    # The sample holds these two rows, each exact in NVFP4 with a global scale of 7 / (6 x 448).
    row = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2) * 7 / 6
    q = checkpoints.open(ROOT / "tests/samples/checkpoint-v1")["0.weight"]
    assert_close(q.dequantize(torch.float32), torch.stack([row, -row / 2]))
