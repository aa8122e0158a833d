import itertools
import re
from unittest import mock

import pytest
import torch
from small_runs import linears
from torch import nn
from transformers.pytorch_utils import Conv1D

import dtype_bridge as db
from dtype_bridge import models, training
from dtype_bridge.graphs.support import Support
from dtype_bridge.training import support


@pytest.fixture
def graphs(monkeypatch):
    """Real graphs are built, and their arguments kept. The nth that is checked has n launches."""
    seen, numbers = mock.Mock(wraps=support.graph), itertools.count(1)

    def check(graph, gpu):
        number = next(numbers)
        return Support("native", None, gpu, "cudnn" if number > 1 else None, number, 1000 * number)

    monkeypatch.setattr(support, "graph", seen)
    monkeypatch.setattr(db.Graph, "check", check)
    return seen


def described(call):
    """Returns each operand's shape, and its scheme or dtype."""
    operands = [x for x in call.args[1:] if x is not None]
    return [(tuple(x.shape), str(getattr(x, "scheme", x.dtype))) for x in operands]


@pytest.mark.parametrize("make", [lambda: nn.Linear(96, 160), lambda: Conv1D(160, 96)])
def test_the_three_products_take_the_quantized_rows_and_columns(make, graphs):
    layer = training.convert(make(), training.Recipe("fp8", "int8", "mxfp8"))
    report = training.check(layer, "b200", rows=64, autocast="bf16")
    assert list(map(described, graphs.call_args_list)) == [
        [((64, 96), "fp8"), ((160, 96), "int8"), ((160,), "torch.bfloat16")],
        [((64, 160), "mxfp8"), ((96, 160), "int8")],
        [((160, 64), "mxfp8"), ((96, 64), "fp8")],
    ]
    dtypes = [call.kwargs["out_dtype"] for call in graphs.call_args_list]
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert (report[""].y.launches, report[""].dx.launches, report[""].dw.launches) == (1, 2, 3)
    # A scale for a whole tensor takes two more launches, to clear and to find its maximum.
    assert report.casts[""] == (3, 3 + 2 + 2)


@pytest.mark.parametrize(("inputs", "casts"), [("mxfp8", (2, 2)), (None, (1, 1))])
def test_quantization_aware_training_quantizes_only_the_first_product(inputs, casts, graphs):
    layer = training.convert(
        nn.Linear(96, 160, False).half(), training.Recipe(inputs, "mxfp4", None)
    )
    assert training.check(layer, "h100").casts[""] == casts
    half = "torch.float16"
    assert list(map(described, graphs.call_args_list)) == [
        [((4096, 96), inputs or half), ((160, 96), "mxfp4")],
        [((4096, 160), half), ((96, 160), half)],
        [((160, 4096), half), ((96, 4096), half)],
    ]


def test_like_layers_are_checked_once_and_share_their_lines(graphs):
    model = training.convert(linears("a.0", "a.1", "b.0", "b.1"), "mxfp8", skip="b")
    assert [
        re.split(" {2,}", line) for line in repr(training.check(model, "b200", 1)).splitlines()
    ] == [
        ["layer", "product", "status", "route", "launches", "staged bytes", "reason"],
        ["a.{0-1} (x2)", "y", "native", "1", "1,000", "b200"],
        ["", "dx", "native", "cudnn", "2", "2,000", "b200"],
        ["", "dW", "native", "cudnn", "3", "3,000", "b200"],
        ["", "3 casts", "3"],
        ["b.{0-1} (x2)", "unquantized", "skipped"],
    ]


def test_layers_that_differ_only_in_their_static_scales_are_checked_once(graphs):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    plan = models.calibrate(
        model, models.plan(model, "fp8", activations="fp8"), [torch.randn(3, 32)]
    )
    assert list(training.check(training.convert(model, plan), "h100")) == ["0", "1"]
    assert graphs.call_count == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"rows": rows}, f"from 1 up, not {rows}") for rows in (0, -1, 2.0, True)],
        ({"autocast": "int8"}, "autocast must be"),
        ({"model": "llama"}, "must be an nn.Module"),
        ({}, "Call training.convert first"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(db.ArgumentError, match=message):
        training.check(**{"model": nn.Linear(3, 3), "gpu": "h100"} | options)
