"""Attention through torch's operator, against a loop over the queries."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from helpers import python_with_peak
from operator_calls import attention_by_queries
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.ops import sdpa

CORNERS = {False: None, True: sdpa.TOP_LEFT, "bottom_right": sdpa.BOTTOM_RIGHT}
SINKS = torch.tensor([2.0, -1, 0.5, 0, -math.inf, 3] + [1] * 9)


def heads_of(queries, keys, value_size=7, key_heads=3):
    shapes = (2, 15, queries, 6), (2, key_heads, keys, 6), (2, key_heads, keys, value_size)
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def attend(q, k, v, causal, lengths=None, window=None, softcap=None, sinks=None):
    rule = sdpa.ScoreRule(q.shape[3] ** -0.5, CORNERS[causal], window, softcap, sinks)
    return sdpa.attend(q, k, v, rule, lengths)


@contextlib.contextmanager
def torchs_calls():
    real = functional.scaled_dot_product_attention
    with mock.patch.object(functional, "scaled_dot_product_attention", wraps=real) as spy:
        yield spy.call_args_list


@pytest.mark.parametrize("causal", CORNERS)
@pytest.mark.parametrize(
    ("queries", "keys", "value_size", "key_heads"),
    [(1, 9, 7, 3), (1, 1, 6, 15), (2, 9, 4, 3), (5, 11, 6, 15), (5, 5, 13, 5), (8, 9, 6, 1)],
)
def test_each_corner_equals_a_loop_over_the_queries(causal, queries, keys, value_size, key_heads):
    operands = heads_of(queries, keys, value_size, key_heads)
    torch.testing.assert_close(attend(*operands, causal), attention_by_queries(*operands, causal))


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "options"),
    [
        (1, 9, False, {"lengths": torch.tensor([4, 0])}),
        (5, 9, "bottom_right", {"lengths": torch.tensor([3, 9])}),
        (5, 9, True, {"lengths": torch.tensor([3, 7]), "window": 2}),
        (5, 11, "bottom_right", {"window": 3}),
        (5, 11, False, {"softcap": 1.5}),
        (5, 11, True, {"sinks": SINKS}),
        (4, 9, "bottom_right", {"lengths": torch.tensor([2, 8]), "softcap": 0.7}),
        (259, 262, "bottom_right", {"window": 4, "sinks": SINKS, "softcap": 3.0}),
        (0, 9, True, {"window": 3}),
    ],
)
def test_masks_softcaps_and_sinks_equal_a_loop_over_the_queries(queries, keys, causal, options):
    q, k, v = heads_of(queries, keys)
    for entry, length in enumerate(options.get("lengths", [])):
        k[entry, :, length:] = v[entry, :, length:] = math.nan
    expected = attention_by_queries(q, k, v, causal, **options)
    torch.testing.assert_close(attend(q, k, v, causal, **options), expected)


def test_a_length_beyond_the_keys_counts_as_all_of_them():
    operands = heads_of(3, 5)
    y = attend(*operands, "bottom_right", torch.tensor([99, 6]))
    torch.testing.assert_close(y, attention_by_queries(*operands, "bottom_right"))


def test_no_queries_still_pass_a_gradient_on():
    q, k, v = (x.requires_grad_() for x in heads_of(0, 5))
    assert attend(q, k, v, True, softcap=2.0).requires_grad


@pytest.mark.parametrize("value_size", [4, 6, 7])
def test_torch_is_given_contiguous_heads_of_one_size(value_size):
    operands = [x.mT.contiguous().mT for x in heads_of(3, 5, value_size)]
    with torchs_calls() as calls:
        attend(*operands, False)
    assert [(x.shape[3], x.stride(3)) for x in calls[0].args[:3]] == [(max(6, value_size), 1)] * 3


def test_operands_that_torch_can_take_are_not_copied():
    operands = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in heads_of(3, 5, 6, 15)]
    with torchs_calls() as calls:
        attend(*operands, False)
    assert all(given is x for given, x in zip(calls[0].args, operands, strict=False))
    assert calls[0].kwargs["enable_gqa"] is False


def test_one_query_of_each_head_joins_those_that_share_its_keys():
    with torchs_calls() as calls:
        attend(*heads_of(1, 5, 6), "bottom_right")
    q, _, _, mask = calls[0].args
    assert q.shape == (2, 3, 5, 6) and mask is None


def test_no_mask_is_as_large_as_the_scores():
    with torchs_calls() as calls:
        attend(*heads_of(20, 30), "bottom_right")
        attend(*heads_of(300, 300, key_heads=1), "bottom_right")
        attend(*heads_of(257, 3), True, window=2)
    of_views, of_square, *of_runs = [call.args[3] for call in calls]
    assert of_views.untyped_storage().nbytes() == (20 + 30) * 8 and of_square is None
    assert calls[1].kwargs["is_causal"] is True
    assert [mask.shape[2] for mask in of_runs] == [128, 128, 1]


@pytest.mark.parametrize("causal", CORNERS)
def test_meta_tensors_take_one_step_and_no_mask(causal):
    with torchs_calls() as calls, mock.patch.object(torch, "arange") as arange:
        y = attend(*[x.to("meta") for x in heads_of(3, 5)], causal)
    assert y.shape == (2, 15, 3, 7) and not calls and not arange.called


def test_an_old_torch_is_given_two_query_rows():
    q, k = torch.randn(1, 2, 1, 8), torch.randn(1, 1, 5, 8)
    spy = mock.Mock(wraps=sdpa.functional.scaled_dot_product_attention)
    with (
        mock.patch.object(sdpa.compat, "may_get_one_query_wrong", return_value=True),
        mock.patch.object(sdpa.functional, "scaled_dot_product_attention", spy),
    ):
        y = db.attention(q, k, k, True)
    assert spy.call_args.args[0].shape[2] == 2
    torch.testing.assert_close(y, k[:, :, :1].expand(q.shape))


@pytest.mark.slow
def test_memory_grows_with_the_sequence_and_not_with_its_square():
    peaks = python_with_peak("""
        import torch, dtype_bridge as db
        for call in [
            lambda x: db.attention(x[:, :, 16:], x, x, "bottom_right"),
            lambda x: db.attention(x, x, db.quantize(x, "mxfp8", axis=-2), True),
            lambda x: db.attention(x, x, x[..., :16], True),
            lambda x: db.attention(x, x, x, True, lengths=torch.tensor([x.shape[2] - 1])),
        ]:
            call(torch.randn(1, 1, 64, 32))
            x = torch.randn(1, 1, 16384, 32)
            print(peak_bytes_of(lambda: call(x)))
    """)
    # The scores would take 4 bytes each.
    assert [int(peak) < 16384**2 / 2 for peak in peaks.split()] == [True] * 4
