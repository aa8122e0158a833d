"""Tensors that no layout took, and that must not pass for a model's own."""

import pytest
import torch
from files import written
from networks import mlp
from safetensors.torch import save_file

from dtype_bridge import checkpoints, models
from dtype_bridge.checkpoints import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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
