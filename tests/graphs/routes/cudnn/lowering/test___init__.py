"""Which operators have cuDNN graphs."""

import pytest
import torch
from cases import BF16, meta
from lowered import best_graph, graphs_of

import dtype_bridge as db


def test_a_norm_has_no_graph():
    assert graphs_of(db.rms_norm, torch.ones(3, 8)) == []


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (db.matmul, "matmul"),
        (db.conv, "conv_fprop"),
        (db.conv_transpose, "conv_dgrad"),
        (db.attention, "sdpa"),
    ],
)
def test_an_operator_is_lowered_to_its_own_node(function, operation):
    x = meta(BF16, 8, 8, 8, 8)
    operands = (x, x, x) if function is db.attention else (x, x)
    assert best_graph(function, *operands).operations == [operation]
