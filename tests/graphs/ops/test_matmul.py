"""matmul and linear, against torch's."""

import pytest
import torch
from operator_calls import DEVICES

import dtype_bridge as db


@pytest.mark.parametrize("device", DEVICES)
def test_int8_accumulates_exactly(device):
    a = torch.full((16, 4112), 127, dtype=torch.int8, device=device)
    a[:, 0] = 2
    assert db.linear(a, a).unique().tolist() == [4111 * 127**2 + 4]
