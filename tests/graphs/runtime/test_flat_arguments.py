"""Operands and options in the form that torch's operators take, and exported programs hold."""

import json

import pytest
import torch
from helpers import assert_same_quantized
from operator_calls import blank

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.conv import CONV
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.runtime.flat_arguments import (
    FlatOperands,
    completed,
    flatten_operands,
    flatten_option,
    option_types,
    unflatten_operands,
    unflatten_options,
)

X = torch.arange(96.0).view(3, 32)


def test_the_numbers_of_absent_plain_and_quantized_operands_stay_as_programs_hold_them():
    assert flatten_operands((X, None, X)) == ([X, X], [1, 0, 1], [0])
    _, facts, sizes = flatten_operands((db.quantize(X, "fp8"), None))
    assert (facts[0], facts[-2:], sizes) == (2, [0, 0], [0, 3, 32])
    operands, places = unflatten_operands(FlatOperands([X], [0, 1], [0]))
    assert operands == (None, X) and places == [None, 0]


@pytest.mark.parametrize("with_proxies", [{}, {"with_proxies": True}])
def test_operands_come_back_with_the_place_of_each_gradient(with_proxies):
    leaf = X.clone().requires_grad_()
    given = db.quantize(X, "nvfp4"), None, X, db.quantize(leaf[:2], "mxfp8"), X[0]
    flat = flatten_operands(given)
    assert (len(flat.tensors), flat.sizes) == (3 + 1 + 2 + 1 + 1, [0, 3, 32, 2, 32])
    (frozen, absent, plain, trained, last), places = unflatten_operands(flat, **with_proxies)
    assert places == [None, None, 3, 6, 7]
    assert absent is None and plain is X and last is given[4]
    assert_same_quantized(frozen, given[0])
    assert_same_quantized(trained, given[3])
    assert not frozen.dequantize().requires_grad
    assert trained.dequantize().requires_grad == bool(with_proxies)


def test_operands_that_an_old_program_lacks_are_absent():
    assert completed(LINEAR, (X, X)) == (X, X, None, None, None)
    assert completed(LINEAR, (X,) * 5) == (X,) * 5


def test_options_become_lists_and_plain_values_and_come_back():
    options = call_of(db.conv, blank(3, 9, 9), blank(5, 3, 2, 2), stride=(2, 3)).options
    for given in options, options._replace(out_scheme=db.Scheme("fp4", 16), padding=()):
        values = [flatten_option(value) for value in given]
        assert json.loads(json.dumps(values)) == values and [] not in values
        assert unflatten_options(CONV, values) == given
    assert unflatten_options(CONV, values[:-1]).channels_last is None
    assert list(option_types(LINEAR)) == ["activation", "out_dtype", "out_scheme", "amax"]
    assert option_types(LINEAR) is option_types(LINEAR)
