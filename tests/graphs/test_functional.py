"""The public functions hand on each argument, and have the defaults that they document."""

import inspect

import pytest
import torch
from cases import BF16
from operator_calls import DEVICES, blank, refusal
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs import functional as public
from dtype_bridge.graphs.functional import call_of

X, W, BIAS, OUT, SCALE = blank(3, 8), blank(5, 8), blank(5), blank(3, 5), blank()
IMAGE, KERNEL, HEADS = blank(6, 20), blank(6, 3, 2), blank(2, 1, 4, 8)
INTEGERS = blank(2, dtype=torch.int32)
POLICY = {"strict": True, "route": "triton"}
FUSED = {"activation": "gelu", "out_dtype": "e5m2", "out_scale": SCALE, "return_amax": True}
GEOMETRY = {"stride": 5, "padding": 4, "dilation": 3, "groups": 2}
QUANTIZED = {"out_scheme": "nvfp4", "out_scale": SCALE}
# Each function's operands, and a value other than the default for each other argument.
ARGUMENTS = {
    db.matmul: ((X, W.mT), {"bias": BIAS, "out": OUT} | FUSED | POLICY),
    db.linear: ((X, W), {"bias": BIAS, "residual": X, "out": OUT} | FUSED | QUANTIZED | POLICY),
    db.gated_linear: (
        (X, W, OUT),
        {"activation": "relu", "out_dtype": BF16, "out": BIAS} | QUANTIZED | POLICY,
    ),
    db.grouped_linear: (
        (X, W, INTEGERS),
        {"bias": BIAS, "activation": "relu", "out_dtype": BF16} | POLICY,
    ),
    db.conv: ((IMAGE, KERNEL), {"bias": blank(6)} | GEOMETRY | FUSED | POLICY),
    db.conv_transpose: (
        (IMAGE, KERNEL),
        {"bias": blank(6), "output_padding": 1} | GEOMETRY | FUSED | POLICY,
    ),
    db.attention: (
        (HEADS, X, W),
        {
            "is_causal": True,
            "scale": 0.5,
            "out_dtype": BF16,
            "lengths": INTEGERS,
            "block_table": INTEGERS[:, None],
            "window": 7,
            "softcap": 3.0,
            "sinks": BIAS,
        }
        | POLICY,
    ),
    db.rms_norm: ((X,), {"weight": W, "eps": 0.5, "residual": OUT, "route": "cpu"} | QUANTIZED),
    db.layer_norm: (
        (X,),
        {"weight": W, "bias": BIAS, "eps": 0.5, "residual": OUT, "route": "cpu"} | QUANTIZED,
    ),
}


@pytest.mark.parametrize("function", ARGUMENTS, ids=lambda function: function.__name__)
def test_arguments_are_handed_on_by_position_as_they_are_by_name(function, monkeypatch):
    monkeypatch.setattr(public, "dispatch", lambda call: call)
    operands, options = ARGUMENTS[function]
    assert len(operands) + len(options) == len(inspect.signature(function).parameters)
    call = function(*operands, **options)
    assert call == call_of(function, *operands, **options)
    assert call.operator.name == function.__name__
    by_default = function(*operands)
    assert by_default[3:] == (None, False, None) and not getattr(by_default.options, "amax", False)


@pytest.mark.parametrize(
    ("graph_function", "function", "extra"),
    [
        (db.matmul_graph, db.matmul, {}),
        (db.conv_graph, db.conv, {}),
        (db.conv_graph, db.conv_transpose, {"transposed": True}),
    ],
)
def test_a_graph_is_of_the_same_call(graph_function, function, extra, monkeypatch):
    monkeypatch.setattr(public, "Graph", lambda call: call)
    operands, options = ARGUMENTS[function]
    for given in {}, {name: value for name, value in options.items() if name != "out"}:
        expected = call_of(function, *operands, **given)
        assert graph_function(*operands, **given, **extra) == expected
        assert db.graph(function, *operands, **given) == expected


def test_the_defaults_are_torchs_and_those_of_the_usual_models():
    x, (gate, up), w = torch.randn(1, 4, 6, 8), torch.randn(2, 5, 8), torch.randn(4, 4, 2, 3)
    small = x / 1000
    pairs = [
        (db.conv(x, w), functional.conv2d(x, w)),
        (db.conv_transpose(x, w), functional.conv_transpose2d(x, w)),
        (db.attention(x, x, x), functional.scaled_dot_product_attention(x, x, x)),
        (db.gated_linear(x, gate, up), functional.silu(x @ gate.mT) * (x @ up.mT)),
        (db.layer_norm(small), functional.layer_norm(small, [8])),
        (db.rms_norm(small), functional.rms_norm(small, [8], eps=1e-6)),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("operator", [torch.matmul, db.quantize, [], "linear"])
def test_only_an_operator_has_a_graph(operator):
    with refusal("graph takes an operator such as dtype_bridge.linear, not"):
        db.graph(operator, X, X)


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("scheme", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 8), (4, 0, 8), (4, 32, 0)])
def test_empty_axes_give_what_torch_gives(device, scheme, m, k, n):
    x, w, bias = (torch.ones(shape, device=device) for shape in [(m, k), (n, k), (n,)])
    y = db.linear(*([db.quantize(t, scheme) for t in (x, w)] if scheme else (x, w)), bias)
    torch.testing.assert_close(y, functional.linear(x, w, bias))
    assert db.conv(torch.ones(0, 2, 5, device=device), x.new_ones(3, 2, 1)).shape == (0, 3, 5)
