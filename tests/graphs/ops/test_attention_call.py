"""How attention's arguments are checked and sorted out."""

import math

import pytest
import torch
from cases import E4M3
from operator_calls import blank, refusal

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of

Q, K = blank(2, 4, 300, 8), blank(2, 1, 301, 8)
LENGTHS, TABLE = blank(2, dtype=torch.int32), blank(2, 5, dtype=torch.int64)


@pytest.mark.parametrize(
    ("is_causal", "k", "lengths", "corner"),
    [
        (False, K, None, None),
        (True, K, None, "TOP_LEFT"),
        (torch.tensor(True), K, None, "TOP_LEFT"),
        ("top_left", K, None, "TOP_LEFT"),
        (" Bottom_Right ", K, None, "BOTTOM_RIGHT"),
        ("bottom_right", blank(2, 1, 7, 8), None, "BOTTOM_RIGHT"),
        ("bottom_right", blank(2, 1, 300, 9), None, "TOP_LEFT"),
        ("bottom_right", Q, LENGTHS, "BOTTOM_RIGHT"),
    ],
)
def test_a_square_mask_starts_at_the_top_left_unless_it_has_lengths(is_causal, k, lengths, corner):
    assert call_of(db.attention, Q, k, k, is_causal, lengths=lengths).options.causal == corner


def test_options_become_plain_values_and_operands_keep_their_order():
    sinks, v = blank(4), blank(2, 1, 301, 9)
    extras = {"lengths": LENGTHS, "block_table": TABLE, "window": 1, "softcap": 30, "sinks": sinks}
    call = call_of(db.attention, Q, K, v, True, 0.5, "bf16", **extras, strict=True, route="cudnn")
    assert call.options == ("TOP_LEFT", 0.5, "bfloat16", 1, 30.0)
    assert type(call.options.softcap) is float
    assert call[2:] == ((Q, K, v, LENGTHS, TABLE, sinks), "cudnn", True, None)
    assert call_of(db.attention, Q, K, K).options == (None,) * 5


def test_a_window_fits_32_bits():
    window = call_of(db.attention, Q, K, K, True, window=10**30).options.window
    assert window == torch.iinfo(torch.int32).max


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_causal": torch.ones(4, 4).bool()}, "attention takes no mask."),
        ({"is_causal": "left"}, "True, False or \"bottom_right\", not 'left'."),
        ({"scale": 0}, "scale must be a positive, finite number, not 0."),
        ({"scale": -0.5}, "scale must be"),
        ({"scale": math.inf}, "scale must be"),
        ({"softcap": "1"}, "softcap must be"),
        ({"window": 4}, "needs is_causal"),
        ({"window": 0, "is_causal": True}, "from 1, not 0."),
        ({"window": True, "is_causal": True}, "from 1, not True."),
        ({"window": 2.0, "is_causal": True}, "from 1, not 2.0."),
        ({"out_dtype": E4M3}, "out_dtype"),
        ({"lengths": blank(2)}, "as int32 or int64 of shape [2], but is torch.float32[2]."),
        ({"lengths": TABLE}, "of shape [2]"),
        ({"lengths": [1, 2]}, "lengths must be a torch.Tensor"),
        ({"lengths": LENGTHS, "q": None}, "of shape [0]"),
        ({"lengths": LENGTHS, "block_table": LENGTHS}, "of shape [2, pages]"),
        ({"block_table": TABLE}, "A block_table needs lengths"),
    ],
)
def test_a_bad_argument_is_refused(options, message):
    with refusal(message):
        call_of(db.attention, **{"q": Q, "k": K, "v": K} | options)
