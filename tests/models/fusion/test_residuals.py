"""A sum goes into the product that is one of its addends."""

import pytest
from traced_graphs import (
    ROWS,
    W,
    product,
    rewritten,
    steps_of,
)

import dtype_bridge as db
from dtype_bridge.models.fusion import residuals


def added_to_itself(x):
    y = product(x)
    return y + y


def read_again(x):
    y = product(x)
    return y + x, y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: product(x) + x, "linear+residual"),
        (lambda x: x + product(x, activation="relu"), "linear+relu+residual"),
        (lambda x: product(x, function=db.matmul).add_(x), "matmul+residual"),
        (lambda x: product(x).neg() + product(x), "linear neg linear+residual"),
        (lambda x: x.add_(product(x)), "linear add_"),
        (lambda x: product(x) + x[0], "linear add"),
        (lambda x: product(x, W, None, x) + x, "linear+residual add"),
        (lambda x: x.T.contiguous().T + product(x), "contiguous linear add"),
        (lambda x: product(x) + x.neg_(), "linear neg_ add"),
        (added_to_itself, "linear add"),
        (read_again, "linear add"),
    ],
)
def test_what_is_fused(function, expected):
    assert steps_of(rewritten(residuals.rewrite, function, ROWS)) == expected
