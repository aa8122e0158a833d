"""The nodes that only move values."""

import pytest
import torch
from user_graphs import close, computed, randn, results_of, tensor

from dtype_bridge.graphs.custom.reference import shapes


def test_the_nodes_that_move_values():
    def build(graph, x):
        part = graph.slice(x, [slice(0, 2), slice(1, 3), slice(0, 4)])
        return (
            graph.reshape(x),
            part,
            graph.transpose(x, [1, 0, 2]),
            graph.concatenate(inputs=[x, x], axis=1),
        )

    x = randn(2, 3, 4)
    expected = [x.view(1, 6, 4), x[:, 1:], x.transpose(0, 1), torch.cat([x, x], 1)]
    close(computed(build, [y.shape for y in expected], x=x), expected)


@pytest.mark.parametrize(
    ("mode", "strides", "expected"),
    [
        ("LOGICAL", (1, 3), [[0, 2], [4, 1], [3, 5]]),
        ("VIEW_ONLY", (2, 1), [[0, 1], [2, 3], [4, 5]]),
        (None, (1, 3), [[0, 3], [1, 4], [2, 5]]),
    ],
)
def test_a_reshape_follows_memory_unless_it_is_logical(mode, strides, expected):
    x, outputs = torch.arange(6.0).view(3, 2).T, {"OUT_0": tensor((3, 2), strides=strides)}
    found = results_of(shapes.reshape, "RESHAPE", {"input": x}, outputs, reshape_mode=mode)
    assert found["OUT_0"].tolist() == expected
