"""What an operator has by default."""

import pytest
import torch
from cases import BF16
from operator_calls import assert_gradients_match, computed, refusal

import dtype_bridge as db
from dtype_bridge.graphs.ops.operands import values_of
from dtype_bridge.graphs.ops.operator import Call, Operator, Output


class Scaled(Operator):
    """(x @ w^T) * gain."""

    operand_names = "x", "gain", "w"
    weight_names = ("w",)

    def compute(self, options, operands, arithmetic):
        x, gain, w = operands
        y = values_of(x, arithmetic.dtype) @ values_of(w, arithmetic.dtype).mT
        return [y if gain is None else y * gain]


SCALED = Scaled()
OPERANDS = X, GAIN, W = torch.ones(2, 3, 7), torch.ones(5), db.quantize(torch.ones(5, 7), "fp8")


def test_the_factors_are_the_first_operand_and_the_weights():
    first, second = SCALED.factors(OPERANDS)
    assert first is X and second is W
    assert SCALED.fixed_sizes(OPERANDS) == [(5, 7)]
    assert SCALED.depth(None, OPERANDS) == 7


def test_by_default_an_operator_claims_nothing():
    assert SCALED.products(None, OPERANDS) == [] and SCALED.row_operands(None, OPERANDS) == ()
    assert SCALED.is_bare(None, OPERANDS) is False and SCALED.tolerance(None, OPERANDS) == 0
    assert SCALED.probe_operand("gain", OPERANDS, X.device) is None
    assert Call(SCALED, None, OPERANDS)[3:] == (None, False, None)


@pytest.mark.parametrize("method", ["outputs", "parts", "padded", "trimmed"])
def test_what_has_no_default_is_not_implemented(method):
    with pytest.raises(NotImplementedError):
        getattr(SCALED, method)(None, OPERANDS)


def test_only_a_factor_may_be_quantized_and_only_the_others_absent():
    SCALED.check_types((W, None, W))
    SCALED.check_types((X, GAIN, X))
    for name, operands in ("x", (None, GAIN, W)), ("gain", (X, W, W)), ("w", (X, GAIN, None)):
        with refusal(f"{name} must be a torch.Tensor"):
            SCALED.check_types(operands)


@pytest.mark.parametrize("wanted", [[0], [1, 2], [0, 1, 2]])
def test_gradients_are_those_of_the_reference(wanted):
    call = Call(SCALED, None, (torch.randn(3, 7), torch.randn(5), torch.randn(5, 7)))
    assert_gradients_match(call, lambda x, gain, w: x @ w.mT * gain, wanted)


def test_an_absent_operand_has_no_gradient_and_a_quantized_one_that_of_its_values():
    grad = torch.ones(2, 3, 5)
    _, of_gain, of_w = SCALED.gradients(None, (X, None, W), grad, [True] * 3, computed)
    assert of_gain is None and torch.equal(of_w, torch.full((5, 7), 6.0))


def test_an_empty_output_has_its_memory_format():
    y = Output((2, 3, 5, 7), BF16, torch.channels_last).empty(torch.device("meta"))
    assert (y.dtype, y.stride(), y.is_meta) == (BF16, (105, 1, 21, 3), True)
