"""How a call reaches its kernel, and how its result reaches `out`."""

import pytest
import torch
from operator_calls import DEVICES

import dtype_bridge as db


@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_out_is_written_in_place_even_where_it_is_an_operand(device):
    x, w = (torch.randint(-2, 3, (32, 32), device=device).float() for _ in "xw")
    expected, address = x @ w.mT + x, x.data_ptr()
    assert db.linear(x, w, residual=x, out=x) is x
    assert torch.equal(x, expected) and x.data_ptr() == address
    room = db.quantize(torch.zeros_like(x), "mxfp8")
    assert db.linear(x, w, out_scheme="mxfp8", out=room) is room
    assert torch.equal(room.dequantize(), db.quantize(x @ w.mT, "mxfp8").dequantize())
