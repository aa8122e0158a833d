"""A Conv1D is stored as the Linear that computes the same."""

import pytest
import torch
from checkpoint_cases import group_of
from files import fp8, read_weights, shards_of, written

import dtype_bridge as db
from dtype_bridge import checkpoints
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import compressed_tensors, conv1d
from dtype_bridge.layouts.conv1d import as_held, listed_in


@pytest.mark.parametrize(("scheme", "stored_shape"), [("fp8_row", (32, 6)), ("mxfp4", (6, 16))])
def test_only_codes_that_are_called_weight_are_transposed(scheme, stored_shape):
    linear = db.quantize(torch.randn(6, 32), scheme)
    stored = conv1d.tensors(group_of(scheme), "fc.weight", linear.mT)
    assert stored.get("fc.weight", stored.get("fc.weight_packed")).shape == stored_shape
    assert stored["fc.weight_scale"].shape == (6, 1)
    found = {each.name: each for each in compressed_tensors.weights(shards_of(stored), None)}
    held = as_held(found | {"other": None}, {"conv1d": ["fc.weight", "absent.weight"]})
    assert list(held) == ["fc.weight"]
    read = read_weights(held.values(), stored)["fc.weight"]
    assert torch.equal(read.dequantize(), linear.dequantize().T)


def test_codes_that_are_no_matrix_are_refused(tmp_path):
    (tmp_path / "dtype_bridge.json").write_text('{"version": 4, "conv1d": ["fc.weight"]}')
    written(tmp_path, {"fc.weight": fp8(8), "fc.weight_scale": torch.ones(1)})
    with pytest.raises(CheckpointError, match=r"cannot have shape \(8,\)"):
        checkpoints.open(tmp_path)


@pytest.mark.parametrize(("listed", "names"), [(["a", 3, "b"], ["a", "b"]), ("a", []), (None, [])])
def test_a_damaged_list_gives_the_names_that_it_has(listed, names):
    assert listed_in({"conv1d": listed}) == names
