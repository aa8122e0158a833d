"""A result that is only quantized for the next layer comes quantized from its operator."""

from types import SimpleNamespace

import pytest
import torch
from fused_models import BOTH, fused, with_static_layers
from helpers import sqnr
from networks import resnet
from traced_graphs import (
    PICTURES,
    ROWS,
    convolved,
    our_calls,
    product,
    quantized,
    rewritten,
    scale_bits,
    steps_of,
)

from dtype_bridge.models.fusion import outputs
from dtype_bridge.tensors.gradients import _EXPORTED_PROXY as GRADIENT_PROXY
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@BOTH
@torch.no_grad()
def test_a_cnn_stays_in_int8(exports):
    x = torch.randn(4, 3, 12, 12)
    model = with_static_layers(resnet(), x, "int8_row", "int8")
    module, counts = fused(model, x, exports)
    assert counts["conv relu int8"] == 2 and sqnr(model(x), module(x)) > 45


HALF = scale_bits(0.5)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("scheme", "static"), [("mxfp8", []), ("mxfp4", []), ("nvfp4", [HALF]), ("fp8", [HALF])]
)
def test_a_product_writes_the_schemes_that_kernels_have(scheme, static, inference):
    graph = rewritten(
        outputs.rewrite, lambda x: quantized(product(x, inference=inference), scheme, *static), ROWS
    )
    assert steps_of(graph) == "view " * len(static) + f"linear+{scheme}"
    assert our_calls(graph)[0].is_inference == inference


def test_a_proxy_comes_from_the_operator_with_autograd_and_a_late_scale_is_moved_up():
    def function(x):
        y = product(x, inference=True)
        return GRADIENT_PROXY(y), quantized(y.detach(), "fp8", HALF)

    graph = rewritten(outputs.rewrite, function, ROWS)
    assert steps_of(graph) == "view linear+fp8" and not our_calls(graph)[0].is_inference


@pytest.mark.parametrize(
    "function",
    [
        lambda x: product(x).neg(),
        lambda x: quantized(product(x), "int8_row"),
        lambda x: quantized(product(x), "fp8"),
        lambda x: quantized(product(x), "nvfp4"),
        lambda x: quantized(product(x), swizzled=False),
        lambda x: quantized(product(x), axis=0),
        lambda x: quantized(product(x), axis=-2),
        lambda x: quantized(product(x), "fp8", x[0, 0].abs()),
        lambda x: quantized((product(x), x.neg_())[0]),
    ],
)
def test_any_other_quantization_stays_apart(function):
    assert "+" not in steps_of(rewritten(outputs.rewrite, function, ROWS))


def test_a_product_that_stays_does_not_hide_a_later_one():
    graph = rewritten(outputs.rewrite, lambda x: quantized(product(product(x))), ROWS)
    assert steps_of(graph) == "linear linear+mxfp8"


@pytest.mark.parametrize(
    ("scheme", "expected"), [("int8", "view conv+int8"), ("fp8", "conv quantize_input")]
)
def test_a_convolution_on_the_cpu_writes_only_int8(scheme, expected):
    graph = rewritten(
        outputs.rewrite, lambda x: quantized(convolved(x), scheme, HALF, axis=-3), PICTURES
    )
    assert steps_of(graph) == expected


@pytest.mark.parametrize(
    ("scheme", "static", "swizzled"),
    [("uint8", [1, 2], False), ("mxfp8", [1], True), ("fp8_group", [], True)],
)
def test_no_operator_writes_zero_points_or_takes_a_scale_or_a_layout_that_its_scheme_lacks(
    scheme, static, swizzled
):
    found = SimpleNamespace(how=(PRESETS[scheme], -1, swizzled), static=static)
    assert not outputs.has_operators_layout(found)
