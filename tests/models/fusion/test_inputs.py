"""An input that several layers quantize alike is quantized once."""

import functools

import pytest
import torch
from fused_models import BOTH, fused, with_static_layers
from networks import Function
from torch import nn
from traced_graphs import (
    ROWS,
    quantized,
    rewritten,
    scale_bits,
    steps_of,
    traced,
)

import dtype_bridge as db
from dtype_bridge.models.fusion import inputs
from dtype_bridge.tensors.gradients import _EXPORTED_PROXY as GRADIENT_PROXY
from dtype_bridge.tensors.inputs import OPERATOR
from dtype_bridge.tensors.schemes import PRESETS


def projections(self, x):
    return torch.cat([self.q(x), self.k(x), self.v(x)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@BOTH
@torch.no_grad()
def test_only_equal_static_scales_are_shared(exports):
    x, layers = torch.randn(8, 64), {name: nn.Linear(64, 16) for name in "qkv"}
    model = with_static_layers(Function(projections, **layers), x, "int8_row", "uint8")
    scale = "stored_weight_input_scale_for_uint8_float32_per_tensor"
    getattr(model.v, scale).view(torch.float32).mul_(2)
    module, counts = fused(model, x, exports)
    assert counts["quantize_input"] == 2 and torch.equal(module(x), model(x))
    getattr(module.k, scale).view(torch.float32).mul_(3)
    with pytest.raises(db.ArgumentError, match="come to differ"):
        module(x)


def after_sharing(function, *scales, are_known=True):
    def read_scale(node):
        return node.meta["example_value"].item() if are_known else None

    return rewritten(
        functools.partial(inputs.rewrite, read_scale=read_scale), function, ROWS, *scales
    )


def written_between(x):
    first = quantized(x)
    return first, quantized(x.neg_()), quantized(x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: [quantized(x) for _ in range(3)], "quantize_input"),
        (lambda x: [quantized(x.detach()) for _ in range(2)], "detach quantize_input"),
        (lambda x: [GRADIENT_PROXY(x) for _ in range(2)], "gradient_proxy"),
        (lambda x: [quantized(x), quantized(x, "mxfp4")], "quantize_input quantize_input"),
        (lambda x: [x.neg().detach(), x.neg().detach()], "neg detach neg detach"),
        (written_between, "quantize_input neg_ quantize_input quantize_input"),
    ],
)
def test_only_the_same_quantization_of_the_same_values_is_shared(function, expected):
    assert steps_of(after_sharing(function)) == expected


def test_the_items_of_a_shared_result_are_shared_and_no_others():
    graph = after_sharing(lambda x: [quantized(x), quantized(x), x[0], x[0]])
    first, second, row, same_row = graph.output_node().args[0]
    assert first == second and len(set(first)) == 2 and row is not same_row


def two_layers(x, first_scale, second_scale):
    return [quantized(x, "int8", scale)[0] + scale for scale in (first_scale, second_scale)]


@pytest.mark.parametrize(
    ("second", "are_known", "count"), [(0.5, True, 1), (0.25, True, 2), (0.5, False, 2)]
)
def test_static_scales_are_shared_if_they_are_known_to_be_equal(second, are_known, count):
    graph = after_sharing(two_layers, scale_bits(0.5), scale_bits(second), are_known=are_known)
    assert steps_of(graph).count("quantize_input") == count


def test_a_shared_quantization_gets_both_scales_to_compare_and_the_products_get_the_first():
    def function(x):  # Each scale is an attribute, which is read just before its layer.
        scales = (x.tracer.proxy(x.tracer.create_arg(scale_bits(0.5))) for _ in range(2))
        return [quantized(x, "int8", scale)[0] + scale for scale in scales]

    graph = after_sharing(function)
    kept, dropped = graph.find_nodes(op="call_function", target=OPERATOR)[0].args[1]
    assert kept is not dropped
    assert {total.args[1] for total in graph.output_node().args[0]} == {kept}


def found_in(function, *arguments):
    graph = traced(function, ROWS, *arguments).graph
    return inputs.only_quantized(next(iter(graph.nodes)))


def test_a_value_that_is_only_quantized_comes_with_its_format_scale_and_proxy():
    found = found_in(
        lambda x, a, b: (GRADIENT_PROXY(x), quantized(x.detach(), "nvfp4", a, b)[0]),
        scale_bits(0.5),
        scale_bits(0.5),
    )
    assert found.how == (PRESETS["nvfp4"], -1, True) and [node.name for node in found.static] == [
        "a"
    ]
    assert found.first is found.proxy is not None and found.node.target is OPERATOR
    plain = found_in(lambda x: quantized(x))
    assert (plain.static, plain.proxy, plain.first) == ([], None, plain.node)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.neg(),
        lambda x: x.detach().neg(),
        lambda x: GRADIENT_PROXY(x),
        lambda x: (quantized(x), x),
        lambda x: (quantized(x), quantized(x)),
        lambda x: (quantized(x), quantized(x.detach())),
    ],
)
def test_a_value_with_any_other_use_is_not_only_quantized(function):
    assert found_in(function) is None
