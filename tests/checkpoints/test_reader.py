"""open: a checkpoint as a lazy mapping."""

import pytest
import torch
from checkpoint_cases import FP8_CONFIG
from files import fp4, fp8, written
from helpers import ROOT
from torch.testing import assert_close

from dtype_bridge import checkpoints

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
