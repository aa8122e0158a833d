"""Tensors that no layout took, and that must not pass for a model's own."""

import pytest
import torch
from files import fp8, shards_of, written
from networks import mlp
from safetensors.torch import save_file

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts.unclaimed import check_accounted_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def check(tensors, quantized=(), is_quantized=False):
    return check_accounted_for(list(tensors), shards_of(tensors).headers, quantized, is_quantized)


INTEGERS = torch.ones(2, 2, dtype=torch.int8)
ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("stored_weight.data_int8", "state dict"), ("SCB", "bitsandbytes"),
        ("qweight", "GPTQ or AWQ"), ("weight_g_idx", "reorders"),
        ("pre_quant_scale", "scales the inputs"), ("weight_scale_2", "is missing"),
        ("scale_weight", "is missing"), ("weight_codes_scale", "convolution"),
        ("up_proj_blocks", "is missing"),
    ],
)  # fmt: skip
def test_a_name_that_only_a_quantized_layer_has_is_refused(name, meaning):
    for stem in "", "fc.":
        with pytest.raises(CheckpointError, match=f"^{stem}{name} .*{meaning}"):
            check({stem + name: ONE})


@pytest.mark.parametrize(
    ("tensors", "is_quantized"),
    [
        ({"a.weight": INTEGERS}, False),
        ({"a.in_proj_weight": INTEGERS[None]}, False),
        ({"a.weight": INTEGERS.view(torch.float4_e2m1fn_x2)}, False),
        ({"a.weight": fp8(2, 2)}, True),
        ({"a.up_proj": fp8(2, 2), "a.zscale": ONE}, False),
        ({"a.weight": fp8(2, 2), "a.scale": ONE}, False),
        ({"a.codes": fp8(2, 2), "a.scale": ONE}, False),
        ({"a.weight": INTEGERS, "a.scales": ONE}, False),
        ({"a.weight": INTEGERS.to(torch.uint32)}, False),
    ],
)
def test_codes_with_no_known_scale_are_refused(tensors, is_quantized):
    with pytest.raises(CheckpointError, match=f"^{next(iter(tensors))} is part of a quantized"):
        check(tensors, is_quantized=is_quantized)


@pytest.mark.parametrize(
    ("tensors", "is_quantized"),
    [
        ({"a.weight": fp8(2, 2), "b.scale": ONE}, False),
        ({"a.weight": INTEGERS[0]}, True),
        ({"a.weight": INTEGERS.bool()}, True),
        ({"a.weight": INTEGERS.half(), "a.scale": ONE}, True),
        ({"a.weight": INTEGERS.to(torch.complex64)}, True),
        ({"a.position_ids": INTEGERS, "a.zeros": INTEGERS, "a.scale": ONE}, True),
        ({"a.codes": INTEGERS}, True),
        ({"a.scaled_weights": INTEGERS}, True),
        ({"a.my_qweight": ONE, "a.absmax_mean": ONE}, True),
    ],
)
def test_a_models_own_tensors_pass(tensors, is_quantized):
    assert check(tensors, is_quantized=is_quantized) is None


def test_a_plain_tensor_with_a_quantized_weights_name_is_refused_with_twelve_of_its_layer():
    tensors = {"b.x": ONE, **{f"a.t{number}": ONE for number in range(13)}}
    with pytest.raises(
        CheckpointError, match=r"^a.t3 .* has t0 \(torch.float32\), .*t11 \(torch.float32\)\.$"
    ):
        check(tensors, quantized={"a.t3"})


def test_a_converted_models_state_dict_is_no_checkpoint(tmp_path):
    save_file(models.convert(mlp(), "fp8_row").state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(checkpoints.CheckpointError, match="converted model's state dict"):
        checkpoints.open(tmp_path)


@pytest.mark.parametrize(
    ("codes", "scale"),
    [("weight._data", "weight._scale"), ("W_q", "scale"), ("_up_proj_qdata", "_up_proj_scale")],
)
def test_another_tools_codes_are_refused(tmp_path, codes, scale):
    tensors = {f"fc.{codes}": torch.ones(8, 8, dtype=torch.int8), f"fc.{scale}": torch.ones(8, 1)}
    with pytest.raises(CheckpointError, match="layout is unknown"):
        checkpoints.open(written(tmp_path, tensors))


@pytest.mark.parametrize("dtype", [torch.uint32, torch.uint16, torch.int64, torch.uint64])
def test_another_tools_codes_are_refused_in_any_integer(tmp_path, dtype):
    codes = torch.zeros(8, 4, dtype=dtype)
    save_file({"fc.weight": codes, "fc.scales": torch.ones(8, 1)}, tmp_path / "model.safetensors")
    with pytest.raises(checkpoints.CheckpointError, match="MLX" if dtype == torch.uint32 else "fc"):
        checkpoints.convert(tmp_path, tmp_path.parent / "out", "float16")
