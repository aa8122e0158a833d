import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from dtype_bridge.testing import formulas

ACTIVATIONS = {
    None: nn.Identity(),
    "relu": nn.ReLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "silu": nn.SiLU(),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_residual_is_added_after_the_activation(activation):
    layer, x, residual = nn.Linear(5, 3), torch.randn(2, 5), torch.randn(2, 3)
    expected = ACTIVATIONS[activation](layer(x))
    arguments = x, layer.weight, layer.bias, activation
    torch.testing.assert_close(formulas.linear(*arguments), expected)
    torch.testing.assert_close(formulas.linear(*arguments, residual), expected + residual)


def test_only_the_gate_is_activated():
    y = formulas.gated_linear(torch.tensor([[2.0]]), torch.tensor([[0.5]]), torch.tensor([[3.0]]))
    assert y.item() == pytest.approx(6 / (1 + math.exp(-1)))


def test_each_expert_takes_its_rows_and_the_rest_are_zero():
    w = torch.tensor([2.0, 3.0, 5.0]).view(3, 1, 1).expand(3, 2, 1)
    y = formulas.grouped_linear(torch.ones(4, 1), w, torch.tensor([1, 1, 3]))
    assert y.tolist() == [[2, 2], [5, 5], [5, 5], [0, 0]]


def queries_keys_and_values():
    return torch.randn(2, 6, 7, 5), torch.randn(2, 2, 7, 5), torch.randn(2, 2, 7, 3)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}])
def test_attention_is_torchs(options):
    qkv = queries_keys_and_values()
    expected = functional.scaled_dot_product_attention(*qkv, enable_gqa=True, **options)
    torch.testing.assert_close(formulas.attention(*qkv, **options), expected)


def test_a_query_with_a_window_a_softcap_and_a_sink():
    (q, k, v), sinks = queries_keys_and_values(), torch.randn(6)
    y = formulas.attention(q, k, v, True, window=3, softcap=1.5, sinks=sinks)
    weights = (1.5 * (k[1, 1, 3:6] @ q[1, 4, 5] / 5**0.5 / 1.5).tanh()).exp()
    torch.testing.assert_close(
        y[1, 4, 5], weights @ v[1, 1, 3:6] / (weights.sum() + sinks[4].exp())
    )


@pytest.mark.parametrize(
    ("formula", "cls"), [(formulas.conv, nn.Conv2d), (formulas.conv_transpose, nn.ConvTranspose2d)]
)
def test_convolutions_are_torchs(formula, cls):
    layer, x = cls(2, 3, 3, padding=1), torch.randn(1, 2, 4, 5)
    torch.testing.assert_close(formula(x, layer.weight, layer.bias, 1, "relu"), layer(x).relu())
