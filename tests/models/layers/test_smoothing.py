"""Smoothing divides inputs and multiplies weights, by parameter and by layer."""

import torch
from torch.testing import assert_close

from dtype_bridge.models.layers import smoothing


def test_a_parameter_gets_its_replacement_or_all_its_factors():
    changes = smoothing.Smoothing(replacements={"norm": torch.tensor([7.0])})
    changes.multiply("w", torch.tensor([3.0, 5.0]))
    changes.multiply("w", torch.tensor([[1.0], [-2.0]]))
    values = torch.full((2, 2), 1.5, dtype=torch.float16)
    assert_close(changes.applied("w", values), torch.tensor([[4.5, 7.5], [-9, -15]]))
    assert changes.applied("norm", values) == 7 and changes.applied("other", values) is values
    assert changes.parameter_names == ["w", "norm"]


def test_the_smoothed_hessian_is_that_of_the_smoothed_inputs():
    x, scale = torch.randn(7, 3), torch.tensor([0.3, 5.0, 1.7])
    changes, hessian = smoothing.Smoothing(input_scales={"fc": scale}), x.T @ x
    assert_close(changes.smoothed_input("fc", x), x / scale)
    assert_close(changes.smoothed_hessian("fc", hessian), (x / scale).T @ (x / scale))
    assert changes.smoothed_input("other", x) is x
    assert changes.smoothed_hessian("other", hessian) is hessian


def test_combining_keeps_every_factor_and_changes_no_part():
    first = smoothing.Smoothing({"a": 1}, {"w": [2]}, {"n": 3})
    second = smoothing.Smoothing({"b": 4}, {"w": [5], "v": [6]}, {"m": 7})
    expected = smoothing.Smoothing({"a": 1, "b": 4}, {"w": [2, 5], "v": [6]}, {"n": 3, "m": 7})
    assert smoothing.combined([first, second]) == expected and first.factors == {"w": [2]}
