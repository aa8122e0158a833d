"""Attention through torch's operator, against a loop over the queries."""

from unittest import mock

import pytest
import torch
from helpers import python_with_peak

import dtype_bridge as db
from dtype_bridge.graphs.ops import sdpa


def test_the_mask_of_views_equals_torchs_lower_right_mask():
    from torch.nn.attention.bias import causal_lower_right

    q, k, v = torch.randn(2, 4, 37, 16), torch.randn(2, 2, 90, 16), torch.randn(2, 2, 90, 24)
    expected = sdpa._fused(q, k, v, 0.25, causal_lower_right(37, 90))
    torch.testing.assert_close(db.attention(q, k, v, "bottom_right"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "db.attention(x[:, :, 16:], x, x, 'bottom_right')",
        "db.attention(x, x, db.quantize(x, 'mxfp8', axis=-2), True)",
        "db.attention(x, x, x[..., :16], True)",
        "db.attention(x, x, x, True, lengths=torch.tensor([len(x[0, 0]) - 1]))",
    ],
)
def test_memory_grows_with_the_sequence_and_not_with_its_square(call):
    peak = python_with_peak(f"""
        import torch, dtype_bridge as db
        x = torch.randn(1, 1, 64, 32)
        {call}
        x = torch.randn(1, 1, 16384, 32)
        print(peak_bytes_of(lambda: {call}))
    """)
    assert int(peak) < 16384**2 / 2  # The scores would take 4 bytes each.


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
