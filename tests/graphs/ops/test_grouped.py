"""grouped_linear, against a loop over the rows."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from cases import BF16, E4M3, meta
from operator_calls import (
    ask,
    assert_gradients_match,
    assert_parts_match,
    blank,
    computed,
    recording_arithmetic,
    refusal,
    regions_of,
)
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.arithmetic import Product
from dtype_bridge.graphs.ops.epilogue import NO_EPILOGUE
from dtype_bridge.graphs.ops.grouped import GROUPED_LINEAR
from dtype_bridge.graphs.ops.operator import Output

F64 = torch.float64


def layer(counts, unrouted, columns=5, has_bias=True, activation=None):
    """A call, and the function of its operands that it has to equal."""
    x = torch.randn(sum(counts) + unrouted, 3, dtype=F64)
    w = torch.randn(len(counts), columns, 3, dtype=F64)
    bias = torch.randn(len(counts), columns, dtype=F64) if has_bias else None
    expert = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))

    def reference(x, w, offsets, bias):
        y = (w[expert] @ x[: len(expert), :, None])[..., 0]
        y = functional.pad(y + bias[expert] if has_bias else y, (0, 0, 0, unrouted))
        return functional.silu(y) if activation else y

    offsets = torch.tensor(counts).cumsum(0)
    return call_of(db.grouped_linear, x, w, offsets, bias, activation), reference


@pytest.mark.parametrize(
    "arguments",
    [
        ([3, 0, 7, 1], 0, 5, False),
        ([3, 0, 7, 1], 14, 5, True),
        ([2, 131, 0], 2, 130, True, "silu"),
        ([4], 1, 5, False, "silu"),
        ([0, 0], 3),
    ],
)
def test_each_row_meets_its_own_expert_forward_and_backward(arguments):
    call, reference = layer(*arguments)
    expected = reference(*call.operands)
    assert ask("outputs", call) == [Output(tuple(expected.shape), F64)]
    torch.testing.assert_close(computed(call), expected)
    assert_parts_match(call, expected)
    for place in [0, 1] if call.operands[3] is None else [0, 1, 3]:
        assert_gradients_match(call, reference, wanted=[place])


@pytest.mark.parametrize("batch_dims", [0, 1, 2])
def test_the_inputs_gradient_keeps_the_experts_quantized_if_they_transpose(batch_dims):
    x, w = torch.ones(4, 3), db.quantize(torch.randn(2, 5, 3), "fp8", batch_dims=batch_dims)
    call, run = call_of(db.grouped_linear, x, w, torch.tensor([1, 4])), mock.Mock(wraps=computed)
    grad_x, *_ = ask("gradients", call, torch.ones(4, 5), [True, False, False, False], run)
    torch.testing.assert_close(grad_x, w.dequantize().sum(1)[[0, 1, 1, 1]])
    assert isinstance(run.call_args.args[0].operands[1], db.QuantizedTensor) == (batch_dims < 2)


def test_16_bit_experts_take_their_gradient_in_float32_on_the_cpu():
    x, w = torch.ones(4, 3, dtype=BF16), torch.ones(2, 5, 3, dtype=BF16)
    call, run = call_of(db.grouped_linear, x, w, torch.tensor([1, 4])), mock.Mock(wraps=computed)
    ask("gradients", call, torch.ones(4, 5, dtype=BF16), [True, False, False, False], run)
    assert [x.dtype for x in run.call_args.args[0].operands[:2]] == [torch.float32] * 2


def test_the_weights_gradient_is_traced_without_reading_the_offsets():
    wanted = [False, True, False, False]
    for context, device in (contextlib.nullcontext(), "meta"), (FakeTensorMode(), "cpu"):
        with context, torch.device(device):
            offsets = torch.ones(2, dtype=torch.int32)
            call = call_of(db.grouped_linear, torch.ones(4, 3), torch.ones(2, 5, 3), offsets)
            assert ask("gradients", call, torch.ones(4, 5), wanted, computed)[1].shape == (2, 5, 3)


def test_second_gradients_are_right():
    x, w, offsets, _ = layer([1, 2], 1, columns=2)[0].operands
    leaves = x.requires_grad_(), w.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, w: db.grouped_linear(x, w, offsets), leaves)


@pytest.mark.parametrize(
    ("options", "is_bare"),
    [({}, True), ({"bias": torch.ones(2, 5)}, False), ({"activation": "relu"}, False)],
)
def test_a_route_rounds_only_if_nothing_follows(options, is_bare):
    x, w, offsets = torch.ones(4, 3).to(BF16), torch.ones(2, 5, 3).to(BF16), torch.tensor([1, 4])
    call, (arithmetic, asked) = (
        call_of(db.grouped_linear, x, w, offsets, **options),
        recording_arithmetic(),
    )
    assert computed(call, arithmetic).dtype == BF16 and ask("is_bare", call) is is_bare
    assert asked == [(None, BF16 if is_bare else torch.float32)]
    assert ask("products", call) == [Product(x, w, offsets)]


def test_rows_may_be_padded_unless_scales_span_them():
    for axis, places in (1, (0,)), (0, ()):
        operands = meta("fp8_row", 4, 3, axis=axis), blank(2, 5, 3), None, None
        assert GROUPED_LINEAR.row_operands(NO_EPILOGUE, operands) == places


def test_parts_are_the_last_128_rows_of_experts_and_the_first_that_have_none():
    last, middle, first = (172, 300), (86, 214), (0, 128)
    assert regions_of(layer([3, 0, 140, 7], 135, columns=300)[0]) == [
        ((0, 3), last),
        ((15, 143), middle),
        ((143, 150), first),
        ((150, 278), last),
    ]
    assert regions_of(layer([0], 5)[0]) == [((0, 5), (0, 5))]


@pytest.mark.parametrize(
    ("count", "sampled"),
    [(11, range(11)), (12, [0, 2, 4, 6, 8, 10, 11]), (34, [*range(0, 33, 4), 33])],
)
def test_at_most_twelve_experts_are_sampled_with_the_last(count, sampled):
    assert [rows[0] for rows, _ in regions_of(layer([1] * count, 0)[0])] == list(sampled)


@pytest.mark.parametrize(
    ("rows", "shares"),
    [
        (4, [1, 3]),  # So few rows all have an expert.
        (5, [1, 3]),
        (51, [1, 2, 0, 2]),
        (14, [1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 1]),
        (9, [1, 0, 0, 0, 2, 0, 1, 0, 0, 0, 2, 0, 2]),  # Every second expert is probed.
    ],
)
def test_the_probed_offsets_share_out_all_rows_but_one_unevenly(rows, shares):
    operands, cpu = (blank(rows, 3), blank(len(shares), 5, 3), None, None), torch.device("cpu")
    routed_rows = 4 if rows == 4 else rows - 1
    expected = [total * routed_rows / sum(shares) for total in itertools.accumulate(shares)]
    assert GROUPED_LINEAR.probe_operand("offsets", operands, cpu).tolist() == expected
    assert all(GROUPED_LINEAR.probe_operand(name, operands, cpu) is None for name in ("x", "bias"))


def test_the_probed_offsets_are_rounded_down_and_take_few_rows_whole():
    operands = blank(3, 3), blank(3, 5, 3), None, None  # The shares are 1, 2 and 1.
    assert GROUPED_LINEAR.probe_operand("offsets", operands, "cpu").tolist() == [0, 2, 3]


def test_offsets_may_repeat_and_end_before_the_last_row():
    x, w = torch.ones(4, 300), torch.ones(3, 5, 300)
    for offsets in [0, 0, 4], [1, 2, 3]:
        y = db.grouped_linear(x, w, torch.tensor(offsets, dtype=torch.int32), route="torch")
        assert y.any(1).sum() == offsets[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(8)}, "x is [rows, in] and w is [experts, out, in]"),
        ({"x": torch.ones(4, 8, 8)}, "the shapes are (4, 8, 8) and (2, 6, 8)"),
        ({"x": torch.ones(4, 7)}, "go in as w.mT"),
        ({"x": torch.ones(4, 9)}, "go in as w.mT"),
        ({"w": torch.ones(6, 8)}, "w is [experts, out, in]"),
        ({"w": torch.ones(2, 6, 8, 8)}, "w is [experts, out, in]"),
        ({"w": torch.ones(0, 6, 8)}, "w is [experts, out, in]"),
        ({"offsets": None}, "each of the 2 experts end, as int32 or int64, but is None."),
        ({"offsets": torch.ones(2)}, "but is torch.float32[2]."),
        ({"offsets": torch.tensor([4])}, "but is torch.int64[1]."),
        ({"offsets": torch.tensor([0, 1, 4])}, "but is torch.int64[3]."),
        ({"offsets": torch.tensor([3, 2])}, "expert 1 starts at 3 and ends at 2"),
        ({"offsets": torch.tensor([1, 5])}, "at most the 4 rows of x"),
        ({"offsets": torch.tensor([-1, 4])}, "expert 0 starts at 0 and ends at -1"),
        ({"bias": torch.ones(6)}, "bias has shape (6,), not (2, 6)."),
        ({"bias": torch.ones(2, 5)}, "bias has shape (2, 5), not (2, 6)."),
        ({"out_dtype": E4M3}, "has 16 bits or more"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    arguments = {"x": torch.ones(4, 8), "w": torch.ones(2, 6, 8), "offsets": torch.tensor([1, 4])}
    with refusal(message):
        db.grouped_linear(**arguments | changes)
