"""Only the nodes that hand their input on, or whose result is never read, are removed."""

import pytest
import torch
from torch.nn import functional
from traced_graphs import (
    ROWS,
    called,
    rewritten,
    steps_of,
)

from dtype_bridge.models.fusion import no_ops

ATEN = torch.ops.aten


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: functional.dropout(x, 0.5, training=False), ""),
        (lambda x: functional.dropout(x, 0.0), ""),
        (lambda x: ATEN.dropout.default(x, 0.5, False), ""),
        (lambda x: ATEN.dropout.default(x, 0.0, True), ""),
        (lambda x: torch.dropout(x, p=0.5, train=False), ""),
        (lambda x: ATEN.dropout.default(x, 1.0, True), "dropout"),
        (lambda x: called(functional.dropout, x, x, 1.0), "dropout"),
        (lambda x: x.float().to("cpu").type_as(x).to(torch.float32, copy=False), ""),
        (lambda x: x.to(torch.float16), "to"),
        (lambda x: x.to(torch.float32, copy=True), "to"),
        (lambda x: x.to(torch.float32, False, True), "to"),
        (lambda x: x.T.to(memory_format=torch.contiguous_format), "to"),
        (lambda x: x.clone().abs(), "clone abs"),
        (lambda x: (x.unsqueeze(0), x.neg(), x.view(-1), x.unsqueeze(1))[-1], "neg view unsqueeze"),
        (lambda x: (ATEN._assert_tensor_metadata.default(x.neg()), x)[1], "neg"),
        (lambda x: (ATEN._assert_tensor_metadata.default(x), x)[1], "_assert_tensor_metadata"),
    ],
)
def test_what_is_left(function, expected):
    assert steps_of(rewritten(no_ops.rewrite, function, ROWS)) == expected
