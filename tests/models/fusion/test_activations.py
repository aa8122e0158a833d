"""An activation goes into the product before it, if nothing else reads that product."""

import pytest
import torch
from torch.nn import functional
from traced_graphs import (
    PICTURES,
    ROWS,
    W,
    convolved,
    product,
    rewritten,
    steps_of,
)

import dtype_bridge as db
from dtype_bridge.models.fusion import activations


def with_earlier_reader(x):
    y = product(x)
    return y * 2, y.relu_()


def with_later_reader(x, relu):
    y = product(x)
    return relu(y), y * 2


def with_a_write_between(x):
    y = product(x)
    x.neg_()
    return y.relu()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: product(x).relu(), "linear+relu"),
        (lambda x: functional.silu(product(x)), "linear+silu"),
        (lambda x: functional.gelu(product(x), approximate="none"), "linear+gelu"),
        (lambda x: functional.gelu(product(x), approximate="tanh"), "linear+gelu_tanh"),
        (lambda x: product(x, function=db.matmul).relu(), "matmul+relu"),
        (lambda x: product(x).tanh() + product(x).relu(), "linear tanh linear+relu add"),
        (lambda x: product(x).ceil(), "linear ceil"),
        (lambda x: product(x, activation="silu").relu(), "linear+silu relu"),
        (lambda x: product(x, W, None, x).relu(), "linear+residual relu"),
        (lambda x: with_later_reader(x, torch.relu_), "linear+relu mul"),
        (lambda x: with_later_reader(x, torch.relu), "linear relu mul"),
        (lambda x: with_later_reader(x, lambda y: functional.gelu(y, out=x)), "linear gelu mul"),
        (with_earlier_reader, "linear mul relu_"),
        (with_a_write_between, "linear neg_ relu"),
    ],
)
def test_what_is_fused(function, expected):
    assert steps_of(rewritten(activations.rewrite, function, ROWS)) == expected


def test_a_convolution_takes_its_activation_too():
    assert (
        steps_of(rewritten(activations.rewrite, lambda x: convolved(x).relu(), PICTURES))
        == "conv+relu"
    )
