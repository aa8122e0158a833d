"""The random operands of the first-use check."""

import pytest
import torch
from cases import BF16, meta

import dtype_bridge as db
from dtype_bridge.graphs.runtime.seeded import seeded_operands


@pytest.mark.parametrize("capacity", [768, 1024, 1536])
def test_the_first_use_check_has_nan_right_after_each_length(capacity):
    cache = meta("fp8_row", 4, 1, capacity, 64)
    graph = db.graph(
        db.attention, meta(BF16, 4, 2, 1, 64), cache, cache, lengths=meta(torch.int32, 4)
    )
    _, _, v, lengths, *_ = seeded_operands(graph._problem, torch.device("cpu"))
    assert 0 in lengths and all(length % 2 for length in lengths if length)
    is_unused = torch.arange(capacity) >= lengths[:, None]
    for part in v.data, v.scale:
        assert torch.equal(part.float().isnan().all(3)[:, 0], is_unused)
