"""The torch operator of compiled graphs that need no gradient."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.runtime import inference_operator
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.flat_arguments import flatten_operands, flatten_option
from dtype_bridge.graphs.runtime.leaf_calls import all_leaves

X, W = torch.arange(96.0).view(3, 32) % 5, db.quantize(torch.arange(160.0).view(5, 32), "nvfp4")


def infer(function, *operands, **options):
    operator, options, operands, route, strict, _ = call_of(function, *operands, **options)
    tensors, facts, sizes = flatten_operands(operands)
    values = [flatten_option(value) for value in options]
    text = inference_operator.as_text(operator.name, facts, route, strict, values)
    return inference_operator.OPERATOR(tensors, sizes, text)


def test_constants_come_back_from_their_text_and_are_parsed_once():
    text = inference_operator.as_text("linear", (1, 0), "cpu", True, ("relu", None))
    assert inference_operator.from_text(text) == (LINEAR, [1, 0], "cpu", True, ["relu", None])
    assert inference_operator.from_text(text) is inference_operator.from_text(text)


def test_a_call_is_searched_for_once_for_each_text_signature_and_size(empty_cache):
    def is_searched(x, w, activation):
        real = inference_operator.first_call
        with mock.patch.object(inference_operator, "first_call", wraps=real) as spy:
            (y,) = infer(db.linear, x, w, None, activation)
        expected = x @ w.dequantize().mT
        torch.testing.assert_close(y, expected.relu() if activation else expected)
        return spy.called

    even, odd = (db.quantize(torch.ones(size, 32), "fp4", axis=0) for size in (6, 5))
    calls = [(X, W, None), (-X, W, None), (-X, W, "relu"), (X[:2], W, None)]
    calls += [(X, even, None), (X, odd, None)]
    assert [is_searched(*call) for call in calls] == [True, False, True, True, True, True]
    assert len(CACHE.calls[False]) == 5


def test_tensors_with_no_signature_are_not_cached(empty_cache):
    with mock.patch.object(inference_operator.extension, "signature", return_value=None):
        torch.testing.assert_close(infer(db.linear, X, W), [X @ W.dequantize().mT])
    assert not CACHE.calls[False]


def test_one_tensor_is_enough():
    torch.testing.assert_close(infer(db.rms_norm, X), [functional.rms_norm(X, [32], eps=1e-6)])
    assert infer(db.rms_norm, X.to("meta"))[0].shape == X.shape


@pytest.mark.parametrize("scheme", [None, "nvfp4", "fp8_row"])
def test_fake_results_are_laid_out_as_real_ones(scheme):
    options = {"out_scheme": scheme, "return_amax": True}
    real = infer(db.linear, X, W, **options)
    torch.testing.assert_close(real, all_leaves(db.linear(X, W, **options)))
    fake = infer(db.linear, X.to("meta"), W.to("meta"), **options)
    assert all(leaf.is_meta for leaf in fake)
    layouts = [[(x.shape, x.stride(), x.dtype) for x in leaves] for leaves in (fake, real)]
    assert layouts[0] == layouts[1]
