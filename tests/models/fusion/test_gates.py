"""Two linear layers on one input whose results are multiplied become one gated_linear."""

import pytest
import torch
from traced_graphs import (
    OTHER_W,
    ROWS,
    W,
    our_calls,
    product,
    rewritten,
    steps_of,
)

import dtype_bridge as db
from dtype_bridge.models.fusion import gates


def gate(x, w=W, *others, **options):
    return product(x, w, *others, activation="silu", **options)


def up(x, w=OTHER_W, *others, **options):
    return product(x, w, *others, **options)


INT8, OTHER_INT8, FP8 = (
    db.quantize(W, "int8_row"),
    db.quantize(OTHER_W, "int8_row"),
    db.quantize(W, "fp8"),
)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gate(x) * up(x),
        lambda x: torch.mul(up(x), gate(x)),
        lambda x: gate(x, INT8) * up(x, OTHER_INT8),
        lambda x: gate(x, route="torch") * up(x, route="torch"),
        lambda x: (x * x.T[0, 0], x * 2, x * x.neg(), gate(x) * up(x))[-1],
    ],
)
def test_a_gate_and_an_up_projection_are_joined(function):
    graph = rewritten(gates.rewrite, function, ROWS)
    assert steps_of(graph).endswith("gated_linear+silu") and len(our_calls(graph)) == 1


def read_again(x, which):
    factors = gate(x), up(x)
    return factors[0] * factors[1], factors[which]


def written_between(x):
    first = gate(x)
    x.neg_()
    return first * up(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gate(x) + up(x),
        lambda x: gate(x) - up(x),
        lambda x: gate(x) * gate(x, OTHER_W),
        lambda x: gate(x) * up(x.neg()),
        lambda x: gate(x) * up(x, W[:1]),
        lambda x: gate(x) * up(x, W, W[0]),
        lambda x: gate(x, W, W[0]) * up(x),
        lambda x: gate(x, W, W[0]) * up(x, W, W[0]),
        lambda x: gate(x, INT8) * up(x, FP8),
        lambda x: gate(x, INT8) * up(x),
        lambda x: gate(x, route="torch") * up(x),
        lambda x: gate(x) * up(x, strict=True),
        lambda x: torch.mul(gate(x), up(x), out=x),
        lambda x: (gate(x) * x, x * up(x)),
        lambda x: read_again(x, 0),
        lambda x: read_again(x, 1),
        written_between,
    ],
)
def test_layers_that_differ_or_are_read_by_others_stay_apart(function):
    assert "gated" not in steps_of(rewritten(gates.rewrite, function, ROWS))
