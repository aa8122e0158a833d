"""matmul and linear, against torch's."""

import pytest
import torch
from cases import BF16, E4M3, meta
from operator_calls import (
    DEVICES,
    ask,
    assert_gradients_match,
    assert_parts_match,
    blank,
    computed,
    integers,
    outputs_of,
    recording_arithmetic,
    refusal,
    regions_of,
)
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.arithmetic import Product
from dtype_bridge.graphs.ops.matmul import MATMUL, batch_shape
from dtype_bridge.graphs.ops.operator import Output

F32, F64 = torch.float32, torch.float64
WINDOWS = [(0, 128), (86, 214), (172, 300)]  # Of 300.
# The shapes of a, b and the bias.
SHAPES = [
    ((3, 7), (7, 5), (5,)),
    ((7,), (7,), ()),
    ((7,), (7, 5), (1,)),
    ((3, 7), (7,), (3,)),
    ((4, 3, 7), (7,), (4, 1)),
    ((7,), (4, 7, 5), (4, 5)),
    ((7,), (2, 4, 7, 5), (5,)),
    ((2, 4, 3, 7), (7, 5), (4, 1, 5)),
    ((3, 7), (4, 7, 5), (3, 1)),
    ((6, 1, 3, 7), (4, 7, 5), (6, 1, 1, 5)),
    ((4, 3, 7), (2, 6, 1, 7, 5), (3, 5)),
    ((130, 3), (3, 131), (130, 1)),
    ((3,), (3, 131), (131,)),
    ((130, 3), (3,), (1,)),
    ((2, 130, 3), (2, 3, 130), (130,)),
]


def doubles(*shapes):
    return [torch.randn(shape, dtype=F64) for shape in shapes]


@pytest.mark.parametrize("shapes", SHAPES)
def test_matmul_has_torchs_shapes_values_parts_and_gradients(shapes):
    call = call_of(db.matmul, *doubles(*shapes), "silu")

    def reference(a, b, bias, *_):
        return functional.silu(a @ b + bias)

    expected = reference(*call.operands)
    assert ask("outputs", call) == [Output(tuple(expected.shape), F64)]
    torch.testing.assert_close(computed(call), expected)
    assert_parts_match(call, expected)
    assert_gradients_match(call, reference, wanted=[0, 1, 2])


@pytest.mark.parametrize("leading", [(), (130,), (2, 3, 5)])
def test_linear_adds_its_residual_last(leading):
    x, w, bias, residual = doubles((*leading, 3), (131, 3), 131, (*leading, 131))
    call = call_of(db.linear, x, w, bias, "gelu", residual=residual)

    def reference(x, w, bias, residual, _):
        return functional.gelu(functional.linear(x, w, bias)) + residual

    torch.testing.assert_close(computed(call), reference(*call.operands))
    assert_parts_match(call, reference(*call.operands))
    for place in range(4):
        assert_gradients_match(call, reference, wanted=[place])


@pytest.mark.parametrize(("activation", "function"), [(None, torch.clone), ("relu", torch.relu)])
def test_gradients_need_no_bias(activation, function):
    call = call_of(db.linear, *doubles((3, 7), (5, 7)), None, activation)
    assert_gradients_match(call, lambda x, w, *_: function(x @ w.mT), wanted=[0, 1])


def test_parts_are_tiles_of_128_in_one_entry_of_the_batch():
    call = call_of(db.matmul, blank(5, 300, 8), blank(8, 300))
    entries = [(0, 1), (2, 3), (4, 5)]
    expected = [(*pair, run) for run in WINDOWS for pair in zip(entries, WINDOWS, strict=True)]
    assert regions_of(call) == expected
    assert_parts_match(call_of(db.linear, torch.ones(300, 1), torch.ones(2, 1)), torch.ones(300, 2))


def test_batches_broadcast_as_in_torch():
    assert batch_shape((3,), (3,)) == ()
    assert batch_shape((1, 0, 2, 3), (0, 1, 3, 2)) == (0, 0)
    a, b, bias = blank(300, 3, 301), blank(300, 301, 302), blank(300, 1, 302)
    assert outputs_of(db.matmul, a, b, bias)[0].shape == (300, 3, 302)


@pytest.mark.parametrize(
    ("function", "a", "b", "options", "message"),
    [
        (db.matmul, (3, 7), (5, 7), {}, "do not match. A weight [N, K] enters a matmul as w.mT."),
        (db.matmul, (3, 7), (8,), {}, "The inner sizes of (3, 7) and (8,) do not match."),
        (db.matmul, (), (7, 5), {}, "The inner sizes"),
        (db.matmul, (3, 7), (), {}, "The inner sizes"),
        (db.matmul, (2, 3, 7), (4, 7, 5), {}, "The batches of (2, 3, 7) and (4, 7, 5) do not"),
        (db.matmul, (4, 3, 7), (0, 7, 5), {}, "do not broadcast"),
        (db.matmul, (0, 3, 7), (2, 7, 5), {}, "do not broadcast"),
        (db.linear, (3, 7), (7,), {}, "A linear weight is [out, in], but the shape is (7,)."),
        (db.linear, (3, 7), (1, 5, 7), {}, "A linear weight is [out, in]"),
        (db.linear, (3, 7), (5, 7), {"bias": blank(3)}, "A bias of shape (3,) does not fit (3, 5)"),
        (db.linear, (3, 7), (5, 7), {"bias": blank(6)}, "does not fit"),
        (db.linear, (3, 7), (5, 7), {"bias": blank(0)}, "does not fit"),
        (db.linear, (3, 7), (5, 7), {"bias": blank(1, 3, 5)}, "does not fit"),
        (db.linear, (3, 7), (5, 7), {"residual": blank(5)}, "(5,), not the output's (3, 5)"),
        (db.linear, (3, 7), (5, 7), {"residual": blank(1, 5)}, "not the output's"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(function, a, b, options, message):
    with refusal(message):
        outputs_of(function, blank(*a), blank(*b), **options)


def test_only_a_matmul_is_told_to_transpose_its_weight():
    with pytest.raises(db.ArgumentError, match=r"do not match\.$"):
        outputs_of(db.linear, blank(3, 7), blank(7, 5))


@pytest.mark.parametrize(
    ("options", "is_bare", "dtype"),
    [
        ({}, True, BF16),
        ({"bias": torch.ones(5)}, True, BF16),
        ({"bias": torch.ones(5), "out_dtype": torch.float16}, True, torch.float16),
        ({"bias": torch.ones(1)}, False, F32),
        ({"bias": torch.ones(6, 5)}, False, F32),
        ({"bias": torch.ones(5), "residual": torch.ones(6, 5)}, False, F32),
        ({"bias": torch.ones(5), "activation": "relu"}, False, F32),
        ({"activation": "relu", "out_dtype": F64}, False, F64),
    ],
)
def test_a_route_adds_the_bias_and_rounds_only_if_nothing_else_follows(options, is_bare, dtype):
    x, w = integers(6, 7, dtype=BF16), integers(5, 7, dtype=BF16)
    call = call_of(db.linear, x, w, **options)
    fused_bias = options.get("bias") if is_bare else None
    arithmetic, asked = recording_arithmetic()
    computed(call, arithmetic)
    assert ask("is_bare", call) is is_bare and asked == [(fused_bias, dtype)]
    assert ask("products", call) == [Product(x, w, bias=fused_bias)]


def test_sums_of_plain_int8_are_asked_for_in_int32():
    x = torch.full((3, 7), 100, dtype=torch.int8)
    expected = torch.full((3, 3), 70000, dtype=torch.int32)
    torch.testing.assert_close(computed(call_of(db.linear, x, x)), expected)


def test_a_matmul_is_a_routes_product_only_with_one_matrix_as_b():
    a, bias = blank(3, 7), blank(5)
    ((_, w, _, fused_bias),) = ask("products", call_of(db.matmul, a, blank(7, 5), bias))
    assert w.shape == (5, 7) and fused_bias is bias
    assert len(ask("products", call_of(db.matmul, a, meta("fp8", 7, 5)))) == 1
    for b in blank(7), blank(2, 7, 5), meta("fp8", 7, 5, batch_dims=1):
        assert ask("products", call_of(db.matmul, a, b)) == []
    assert not ask("is_bare", call_of(db.matmul, a, blank(2, 7, 5), bias))
    assert not ask("is_bare", call_of(db.matmul, blank(7, 7), blank(7), blank(7)))


@pytest.mark.parametrize(
    ("function", "a", "b", "options", "places"),
    [
        (db.linear, blank(2, 3, 7), (5, 7), {}, (0,)),
        (db.linear, blank(3, 7), (5, 7), {"bias": blank(5), "residual": blank(3, 5)}, (0, 3)),
        (db.linear, blank(3, 7), (5, 7), {"bias": blank(1, 5)}, (0,)),
        (db.linear, blank(2, 7), (5, 7), {"bias": blank(2, 5)}, ()),
        (db.linear, blank(2, 3, 7), (5, 7), {"bias": blank(1, 1, 5)}, ()),
        (db.linear, blank(3, 7), (5, 7), {"out_scheme": "fp8_block"}, ()),
        (db.linear, meta("fp8_row", 3, 7, axis=0), (5, 7), {}, ()),
        (db.matmul, blank(3, 7), (2, 7, 5), {}, ()),
        (db.matmul, blank(3, 7), (7,), {}, ()),
    ],
)
def test_rows_may_be_padded_only_if_each_is_computed_alone(function, a, b, options, places):
    assert ask("row_operands", call_of(function, a, blank(*b), **options)) == places


@pytest.mark.parametrize(("b", "sizes"), [((7, 5), [(7, 5)]), ((7,), []), ((2, 7, 5), [])])
def test_only_a_matrix_is_a_weight_of_fixed_size(b, sizes):
    assert MATMUL.fixed_sizes((blank(3, 7), blank(*b), None, None, None)) == sizes


def test_a_plain_fp8_input_gives_the_weights_dtype_unless_the_output_is_quantized():
    x, w = blank(4, 4, dtype=E4M3), blank(4, 4, dtype=torch.float16)
    for function in db.matmul, db.linear:
        assert outputs_of(function, x, w)[0].dtype == torch.float16
        assert outputs_of(function, x, w, out_scale=2.0)[0].scheme == db.Scheme("e4m3")
    assert outputs_of(db.linear, x, w, out_scheme="fp8")[0].dtype == F32


@pytest.mark.parametrize("device", DEVICES)
def test_int8_accumulates_exactly(device):
    a = torch.full((16, 4112), 127, dtype=torch.int8, device=device)
    a[:, 0] = 2
    assert db.linear(a, a).unique().tolist() == [4111 * 127**2 + 4]
