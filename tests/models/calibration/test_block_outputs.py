import itertools
import math

import pytest
import torch
from networks import Function
from torch.testing import assert_close

from dtype_bridge.models.calibration.block_outputs import (
    BlockOutputs,
    BlockResult,
    replay_result,
    result_of,
)

EVERYTHING = set(itertools.product("ab", range(3)))


def test_what_a_block_puts_in_a_dict_is_recorded_and_can_be_handed_on():
    def forward(self, x, shared, state):
        shared.update(new=x, changed=[1])
        state["count"] = 3
        return x + 1

    block = Function(forward)
    block.forward = None  # What replaces a block's forward is passed by.
    result = result_of(block, (5, {"old": 1, "changed": [1]}), {"state": {}})
    assert result == (6, {1: {"new": 5, "changed": [1]}, "state": {"count": 3}})
    shared, state = {"old": 2}, {}
    assert replay_result(result, (0, shared), {"state": state}) == 6
    assert (shared, state) == ({"old": 2, "new": 5, "changed": [1]}, {"count": 3})


def kept(*tensors):
    outputs = BlockOutputs(torch.device("cpu"))
    for sample, tensor in enumerate(tensors):
        outputs.keep("a", sample, BlockResult(tensor, {}), EVERYTHING)
    return outputs


def test_a_result_comes_back_as_it_was_whatever_is_done_to_the_tensors():
    x, outputs = torch.arange(3.0), BlockOutputs(torch.device("cpu"))
    outputs.keep("a", 4, BlockResult((None, x), {0: {"keys": x + 5}}), EVERYTHING)
    x.zero_()
    outputs.replayed("a", 4, {}).output[1].zero_()
    (nothing, first), added = outputs.replayed("a", 4, {})
    assert (nothing, first.tolist(), added[0]["keys"].tolist()) == (None, [0, 1, 2], [5, 6, 7])
    assert [outputs.has("a", 4), outputs.has("a", 3), outputs.has("b", 4)] == [True, False, False]


WHOLE = torch.arange(35.0).view(5, 7)


@pytest.mark.parametrize(
    ("tensors", "copies"),
    [
        ([WHOLE, WHOLE[:3, :4], WHOLE], 1),
        ([WHOLE[:3, :4], WHOLE, WHOLE[:2]], 1),
        ([WHOLE, WHOLE[1:], WHOLE[1:3]], 2),
        ([WHOLE[:3], WHOLE[:, :4]], 2),
        ([WHOLE, WHOLE.double(), WHOLE], 3),
        ([WHOLE, WHOLE[0], WHOLE], 3),
    ],
)
def test_a_corner_of_the_previous_samples_tensor_is_held_once(tensors, copies):
    outputs = kept(*tensors)
    assert_close([outputs.replayed("a", n, {}).output for n in range(len(tensors))], tensors)
    assert len({id(each["a", 0].storage) for each in outputs._kept.values()}) == copies


def test_what_is_no_longer_needed_comes_back_as_nan_of_its_shape_and_dtype():
    outputs, placeholders = kept(WHOLE, WHOLE + 1), {}
    outputs.keep("b", 0, BlockResult((WHOLE, WHOLE.half(), WHOLE * 2), {}), {("b", 2)})
    dropped = outputs.replayed("a", 0, placeholders).output
    unneeded, half, needed = outputs.replayed("b", 0, placeholders).output
    assert dropped is unneeded
    nan = torch.full((5, 7), math.nan)
    assert_close([dropped, half, needed], [nan, nan.half(), WHOLE * 2], equal_nan=True)
    assert torch.equal(outputs.replayed("a", 1, {}).output, WHOLE + 1)
