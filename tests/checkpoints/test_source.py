"""A folder as the source of a conversion: its tensors, as those of a model."""

import pytest
import torch

from dtype_bridge import checkpoints


def test_load_refuses_to_drop_a_layers_bias(tmp_path):
    checkpoints.save(torch.nn.Sequential(torch.nn.Linear(8, 8)), tmp_path)
    with pytest.raises(checkpoints.CheckpointError, match="no place for the stored bias"):
        checkpoints.load(torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)), tmp_path)
