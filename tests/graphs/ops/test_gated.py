"""gated_linear, against its definition."""

import pytest
import torch
from cases import BF16, E4M3, meta
from operator_calls import (
    ask,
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
from dtype_bridge.graphs.ops.operator import Output


@pytest.mark.parametrize("leading", [(), (130,), (2, 3, 5)])
@pytest.mark.parametrize(
    ("activation", "function"), [("silu", functional.silu), (None, torch.clone)]
)
def test_the_activation_applies_once_and_to_the_gate_alone(leading, activation, function):
    x, (gate, up) = torch.randn(*leading, 3).double(), torch.randn(2, 131, 3).double()
    call, expected = call_of(db.gated_linear, x, gate, up, activation), function(x @ gate.mT)
    expected *= x @ up.mT
    assert ask("outputs", call) == [Output((*leading, 131), torch.float64)]
    torch.testing.assert_close(computed(call), expected)
    assert_parts_match(call, expected)


def test_a_route_multiplies_twice_into_float32():
    x, gate, up = (integers(rows, 8, dtype=BF16) for rows in (3, 5, 5))
    call, (arithmetic, asked) = call_of(db.gated_linear, x, gate, up), recording_arithmetic()
    assert computed(call, arithmetic).dtype == BF16 and asked == [(None, torch.float32)] * 2
    assert ask("products", call) == [Product(x, gate), Product(x, up)]


def test_parts_are_tiles_of_128():
    call = call_of(db.gated_linear, blank(130, 8), blank(300, 8), blank(300, 8))
    rows, columns = [(0, 128), (1, 129), (2, 130)], [(0, 128), (86, 214), (172, 300)]
    assert regions_of(call) == [(row, column) for column in columns for row in rows]


def test_rows_may_be_padded_only_if_each_is_computed_alone():
    w = blank(5, 8)
    assert ask("row_operands", call_of(db.gated_linear, w, w, w)) == (0,)
    assert ask("row_operands", call_of(db.gated_linear, w, w, w, out_scheme="fp8_block")) == ()
    assert ask("row_operands", call_of(db.gated_linear, meta("fp8_row", 3, 8, axis=0), w, w)) == ()


def test_the_output_may_be_quantized_under_a_fixed_scale():
    x, w = torch.ones(3, 300).to(E4M3), torch.ones(5, 300).half()
    assert outputs_of(db.gated_linear, x, w, w) == [Output((3, 5), torch.float16)]
    assert outputs_of(db.gated_linear, x, w, w, out_scheme="fp8")[0].dtype == torch.float32
    y = computed(call_of(db.gated_linear, x, w, w, out_scheme="fp8", out_scale=300**2 / 8))
    assert y.data.float().unique().tolist() == [8]


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 8), (8,), (8,)),
        ((3, 8), (5, 8, 8), (5, 8, 8)),
        ((3, 8), (5, 8), (4, 8)),
        ((3, 8), (5, 8), (6, 8)),
        ((), (5, 8), (5, 8)),
        ((3, 7), (5, 8), (5, 8)),
        ((3, 9), (5, 8), (5, 8)),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes):
    with refusal("both [out, in], but the shapes are {}, {} and {}.".format(*shapes)):
        outputs_of(db.gated_linear, *[blank(*shape) for shape in shapes])
