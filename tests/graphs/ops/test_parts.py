"""The small parts of a problem that the first-use check computes."""

from unittest import mock

import pytest
import torch
from cases import BF16

import dtype_bridge as db
from dtype_bridge.graphs.ops.parts import OutputAxis, cut, leading_axes, parts_along, windows


@pytest.mark.parametrize(
    ("size", "width", "expected"),
    [
        (20, 3, [(0, 3), (8, 11), (17, 20)]),
        (13, 7, [(0, 7), (3, 10), (6, 13)]),
        (6, 5, [(0, 5), (0, 5), (1, 6)]),
        (3, 5, [(0, 3)] * 3),
    ],
)
def test_windows_lie_at_the_start_in_the_middle_and_at_the_end(size, width, expected):
    assert windows(size, width) == tuple(slice(*run) for run in expected)


def test_a_part_has_one_entry_of_each_batch_axis_and_128_rows():
    assert leading_axes((3, 5, 7, 300, 64), [0, 3]) == [
        (3, 1, {0: 0, 3: 0}),
        (5, 1, {0: 1, 3: 1}),
        (7, 1, {0: 2, 3: 2}),
        (300, 128, {0: 3, 3: 3}),
    ]
    assert leading_axes((64,), [0]) == []


def test_a_plain_operand_is_cut_with_no_copy():
    x = torch.randn(3, 5, 7).half()
    piece = cut(x, {2: slice(1, 4), 0: slice(2, 3)})
    assert torch.equal(piece, x[2:3, :, 1:4]) and piece.data_ptr() == x[2, 0, 1].data_ptr()


@pytest.mark.parametrize(
    ("scheme", "run", "dequantized_columns"),
    [
        ("nvfp4", slice(50, 70), 32),  # 48 to 80.
        ("nvfp4", slice(48, 64), 16),
        ("mxfp8", slice(70, 99), 36),  # 64 to the end.
        ("fp8", slice(51, 54), 3),
        ("fp4", slice(51, 55), 6),  # Whole bytes: 50 to 56.
        ("fp8_row", slice(51, 54), 3),
        (db.Scheme("int4", 3), slice(52, 55), 12),  # Whole blocks and bytes: 48 to 60.
    ],
)
def test_a_quantized_operand_is_dequantized_only_around_the_runs(scheme, run, dequantized_columns):
    q, real = db.quantize(torch.randn(9, 100).to(BF16), scheme), db.QuantizedTensor.dequantize
    with mock.patch.object(db.QuantizedTensor, "dequantize", autospec=True) as spy:
        spy.side_effect = real
        piece = cut(q, {0: slice(3, 5), 1: run})
    assert torch.equal(piece, q.dequantize(torch.float32)[3:5, run])
    assert spy.call_args.args[0].shape == (2, dequantized_columns)


def test_each_window_of_one_axis_meets_each_of_the_others_together():
    x, w = torch.randn(5, 7), torch.randn(4, 9)
    axes = [OutputAxis(5, 1, {0: 0}), OutputAxis(9, 3, {2: 1}), OutputAxis(7, 3, {0: 1})]
    parts = list(parts_along("options", (x, None, w), axes, across=1))
    starts = [tuple(run.start for run in part.region) for part in parts]
    assert starts == [(other, across, other) for across in (0, 3, 6) for other in (0, 2, 4)]
    for options, (own_x, absent, own_w), (rows, columns, depth) in parts:
        assert options == "options" and absent is None
        assert torch.equal(own_x, x[rows, depth]) and torch.equal(own_w, w[:, columns])


def test_a_small_problem_is_one_part():
    (part,) = parts_along(None, (torch.ones(5),), [OutputAxis(5, 128, {0: 0})], across=0)
    assert part.region == (slice(0, 5),)
