"""Which tensors of a checkpoint make each tensor of a model."""

import pytest
import torch
from families import mixture
from files import written
from torch import nn

from dtype_bridge import checkpoints, models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_missing_expert_is_an_error(tmp_path):
    (model := mixture("Mixtral")).save_pretrained(tmp_path / "source")
    kept = {n: t for n, t in checkpoints.open(tmp_path / "source").items() if ".2.w3." not in n}
    with pytest.raises(checkpoints.CheckpointError, match="expert 2 is missing"):
        checkpoints.load(model, written(tmp_path, kept))


def test_an_accent_matches_in_either_form(tmp_path):
    written(tmp_path, {"cafe\u0301.weight": torch.ones(2, 2)})
    model = checkpoints.load(nn.ModuleDict({"caf\xe9": nn.Linear(2, 2, bias=False)}), tmp_path)
    assert model["caf\xe9"].weight.sum() == 4
    assert models.plan(model, "fp8", skip="cafe\u0301").layers["caf\xe9"].scheme is None
