import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import dry_run
import pytest
import torch
from helpers import sqnr
from networks import llama
from small_runs import bars_of, entry_of
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.graphs.routes.cost import Cost
from dtype_bridge.graphs.support import Support
from dtype_bridge.models.plans import gpu_support
from dtype_bridge.models.plans.entries import ConvolutionCall
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.slow
@pytest.mark.driver
def test_check_gives_each_layers_support_and_checks_a_problem_once(monkeypatch):
    model, calls, check = llama().bfloat16(), [], db.Graph.check
    monkeypatch.setattr(db.Graph, "check", lambda *a: calls.append(1) or check(*a))
    weight_only = models.plan(model, "fp8_row").check("h100")
    assert ({s.status for s in weight_only.values()}, len(weight_only), len(calls)) == (
        {"emulated"},
        14,
        3,
    )
    both = models.plan(model, "fp8_row", activations="fp8_row").check("h100", rows=64)
    assert {s.status for s in both.values()} == {"native"}
    assert "model.layers.{0-1}.mlp.up_proj (x2)" in str(both)


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.newest_torch
@pytest.mark.parametrize(
    ("gpu", "weights", "inputs", "is_static", "launches"),
    [
        ("b200", "nvfp4", "nvfp4", True, 2),
        ("b200", "nvfp4", "nvfp4", False, 3),
        ("rtx5090", "mxfp8", "mxfp8", False, 2),
        ("h100", "fp8_row", "fp8", True, 2),
        ("a100", "int8_row", "int8", True, 2),
    ],
)
def test_check_counts_what_the_layers_launch(gpu, weights, inputs, is_static, launches):
    model = nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(2)]).bfloat16()
    x, plan = torch.randn(3, 256).bfloat16(), models.plan(model, weights, activations=inputs)
    plan = models.calibrate(model, plan, [x]) if is_static else plan
    table = plan.check(gpu, rows=3)
    assert [support.launches for support in table.values()] == [launches] * 2
    assert re.search(rf"total +{2 * launches} ", repr(table))
    expected = models.convert(model, plan).requires_grad_(False)(x)
    with dry_run.on(gpu) as launched:
        model(x)
        for kind in vars(launched).values():
            kind.clear()
        assert sqnr(expected, model(x)) > 25
    assert sum(map(len, vars(launched).values())) == table.launches


FP8, ROWS, NVFP4 = PRESETS["fp8"], PRESETS["fp8_row"], PRESETS["nvfp4"]
NATIVE = Support("native", 7, "why", "cudnn", launches=3, staged_bytes=1000)


@pytest.fixture
def graphs(monkeypatch):
    """Real graphs are built, and their arguments kept. Checking one gives `answer`."""
    seen = SimpleNamespace(answer=NATIVE)
    for name in "graph", "conv_graph":
        setattr(seen, name, mock.Mock(wraps=getattr(gpu_support, name)))
        monkeypatch.setattr(gpu_support, name, getattr(seen, name))
    monkeypatch.setattr(db.Graph, "check", lambda graph, gpu: {"h100": seen.answer}[gpu])
    return seen


def support_of(rows=7, **fields):
    return gpu_support.of_layers({"fc": entry_of(**fields)}, "h100", rows)["fc"]


def described(operands):
    """Returns each one's shape, and its scheme or dtype."""
    return [
        None if x is None else (tuple(x.shape), getattr(x, "scheme", x.dtype)) for x in operands
    ]


@pytest.mark.parametrize(
    ("fields", "x", "w", "bias"),
    [
        ({"scheme": FP8}, torch.float32, FP8, None),
        (
            {"scheme": FP8, "in_axis": -1, "activations": ROWS, "bias_values": 5},
            ROWS,
            FP8,
            ((5,), torch.float32),
        ),
        (
            {"scheme": ROWS, "shape": (96, 5), "out_axes": (1,), "in_axis": 0},
            torch.float32,
            None,
            None,
        ),
        ({"scheme": torch.float16, "compute": torch.float16}, torch.float16, torch.float16, None),
        (
            {"scheme": FP8, "activations": PRESETS["uint8"], "input_range": (0, 1)},
            PRESETS["uint8"],
            FP8,
            None,
        ),
    ],
)
def test_a_matrix_is_checked_as_a_linear_on_the_rows(fields, x, w, bias, graphs):
    assert support_of(**fields)[:3] == NATIVE[:3]
    operator, *operands = graphs.graph.call_args.args
    assert operator is db.linear
    assert described(operands) == [((7, 96), x), ((5, 96), w or operands[1].scheme), bias]


@pytest.mark.parametrize(
    "axes",
    [
        {"shape": (3, 5, 96), "out_axes": (0, 1), "in_axis": 2},
        {"shape": (3, 96, 5), "out_axes": (0, 2), "in_axis": 1},
    ],
)
def test_a_stack_is_checked_as_a_grouped_linear(axes, graphs):
    support_of(scheme=NVFP4, activations=NVFP4, batch_dims=1, bias_values=15, **axes)
    operator, *operands = graphs.graph.call_args.args
    assert operator is db.grouped_linear and operands[1].swizzled
    assert described(operands) == [
        ((7, 96), NVFP4),
        ((3, 5, 96), NVFP4),
        ((3,), torch.int32),
        ((3, 5), torch.float32),
    ]


GEOMETRY = {"stride": (2,), "padding": (4,), "dilation": (5,), "groups": 3}
TRANSPOSED = {"shape": (12, 5, 7), "out_axes": (1,), "in_axis": 0, "transposed_groups": 3}


@pytest.mark.parametrize(
    ("fields", "output_padding", "w", "status"),
    [
        ({"scheme": ROWS, "shape": (15, 4, 7)}, None, ROWS, "native"),
        ({"scheme": torch.float32, "shape": (15, 4, 7)}, None, torch.float32, "native"),
        ({"scheme": FP8, **TRANSPOSED}, (1,), FP8, "native"),
        ({"scheme": ROWS, **TRANSPOSED}, (0,), torch.float32, "emulated"),
    ],
)
def test_a_convolution_is_checked_on_its_calibrated_input(
    fields, output_padding, w, status, graphs
):
    call = ConvolutionCall(input_shape=(2, 12, 50), output_padding=output_padding, **GEOMETRY)
    assert support_of(convolution=call, bias_values=15, **fields).status == status
    args, kwargs = graphs.conv_graph.call_args
    assert described(args) == [
        ((2, 12, 50), torch.float32),
        (fields["shape"], w),
        ((15,), torch.float32),
    ]
    assert kwargs == GEOMETRY | {
        "transposed": bool(output_padding),
        "output_padding": output_padding or 0,
    }
    graphs.answer = Support("unsupported", None, "why")
    assert support_of(convolution=call, **fields) is graphs.answer
    assert graphs.conv_graph.call_args.args[2] is None


def test_two_groups_are_dequantized_too(graphs):
    call = ConvolutionCall(input_shape=(2, 12, 50), output_padding=(0,), **GEOMETRY | {"groups": 2})
    support = support_of(scheme=ROWS, convolution=call, **TRANSPOSED | {"transposed_groups": 2})
    assert "dequantized at each call" in support.reason


def test_an_embedding_and_a_convolution_of_unknown_size_need_no_graph():
    assert support_of(scheme=FP8, type="ScaledEmbedding").reason.startswith("It looks rows up")
    assert support_of(scheme=FP8, shape=(5, 96, 3)).status == "unknown"


@pytest.mark.parametrize("fields", [{"bias_values": 5}, {"activations": FP8}, {"shape": (5, 9, 3)}])
def test_a_layer_that_multiplies_is_no_lookup_whatever_its_name(fields, graphs):
    assert "looks rows up" not in support_of(scheme=FP8, type="PatchEmbedding", **fields).reason


@pytest.mark.parametrize(
    ("fields", "launches"),
    [
        ({}, 0),
        ({"compute": torch.float16}, 1),
        ({"activations": FP8, "input_range": (0, 1)}, 1),
        ({"activations": FP8}, 2),
    ],
)
def test_a_cast_takes_a_launch_and_a_dynamic_scale_one_more(fields, launches, graphs):
    assert support_of(65536, scheme=FP8, **fields).launches == 3 + launches


def test_what_preparing_the_input_stages_is_added(graphs, monkeypatch):
    monkeypatch.setattr(gpu_support, "cost_of", lambda prepare: prepare() or Cost(6, 44))
    support = support_of(scheme=FP8)
    assert (support.route, support.launches, support.staged_bytes) == ("cudnn", 9, 1044)


def test_like_layers_are_checked_once_and_share_a_line(graphs, monkeypatch):
    """Each also stages the 96 codes of its input."""
    bars = bars_of(gpu_support, monkeypatch)
    first = entry_of(scheme=FP8, activations=FP8, input_range=(0, 1))
    details = {
        "module": "b",
        "group": "g",
        "sqnr": 3.0,
        "norm": "n",
        "relu": "r",
        "input_range": (2, 3),
    }
    layers = {"a.0": first, "a.1": replace(first, **details), "left": entry_of()}
    table = gpu_support.of_layers(
        layers | {"conv": entry_of(scheme=FP8, shape=(3, 3, 3))}, "h100", 1
    )
    assert graphs.graph.call_count == 1 and bars == [(3, 3)]
    assert [re.split(" {2,}", line)[:6] for line in repr(table).splitlines()] == [
        ["layer", "status", "route", "launches", "staged bytes", "reason"],
        ["a.{0-1} (x2)", "native", "cudnn", "4", f"{1000 + 96:,}", "why"],
        ["conv", "unknown", "0", "0", "Calibrate the plan, which finds the size of its input."],
        ["total", "8", f"{2 * (1000 + 96):,}"],
    ]


@pytest.mark.parametrize("rows", [0, -1, 2.0, True])
def test_rows_are_a_positive_integer(rows):
    with pytest.raises(db.ArgumentError, match=f"from 1 up, not {rows}"):
        support_of(rows)
