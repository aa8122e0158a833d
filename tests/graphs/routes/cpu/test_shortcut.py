"""Layers run on their operands' leaves, with torch's product standing in for the kernel."""

from unittest import mock

import pytest
import torch
from cases import ACTIVATIONS, BF16, E4M3, exact
from route_problems import assert_near, problem_and_operands, varied
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.routes.cpu import shortcut
from dtype_bridge.graphs.runtime.leaf_calls import all_leaves
from dtype_bridge.graphs.runtime.route import RunWithShortcut


def multiply(x, w, bias, out):
    """Takes an int8_row weight, as the native kernels do: contiguous, and [out, in]."""
    (values,), (codes, scales) = x, w
    assert codes.is_contiguous()
    weight = codes.view(torch.int8) * scales.view(torch.float32).view(-1, 1)
    out.copy_(functional.linear(values.float(), weight) + (0 if bias is None else bias))
    return bool(out.isfinite().all())


def prepared(function, *arguments, product_for=lambda x, w: multiply, **options):
    """Returns the run, and the leaves to call it on."""
    problem, operands = problem_and_operands(function, *arguments, **options)
    run = shortcut.prepared(lambda _: reference_arithmetic(torch.float32), product_for, problem)
    return run, all_leaves(operands)


def on_leaves(function, *arguments, **options):
    run, leaves = prepared(function, *arguments, **options)
    return run.on_leaves(leaves)


@pytest.fixture
def x():
    return torch.randn(2, 3, 8)


@pytest.fixture
def w():
    return varied("int8_row", 32, 8)


@pytest.mark.parametrize(
    ("has_bias", "activation", "has_residual", "dtype"),
    [
        (False, None, False, torch.float32),
        (True, None, False, BF16),
        (True, "gelu", False, torch.float32),
        (False, "relu", True, BF16),
        (True, None, True, torch.float32),
        (False, "silu", False, torch.float16),
    ],
)
def test_a_linear_layer_applies_its_bias_activation_and_residual_in_order(
    x, w, has_bias, activation, has_residual, dtype
):
    bias, residual = torch.randn(32) * has_bias, torch.randn(2, 3, 32) * has_residual
    (y,) = on_leaves(
        db.linear,
        x,
        w,
        bias if has_bias else None,
        activation,
        dtype,
        residual=residual if has_residual else None,
    )
    expected = ACTIVATIONS[activation](exact(x) @ exact(w).mT + bias) + residual
    assert y.dtype == dtype
    assert_near(y, expected, 1e-5 if dtype == torch.float32 else 2**-8)


def test_a_bare_product_is_written_by_the_kernel_in_the_outputs_dtype(x, w):
    kernel = mock.Mock(side_effect=multiply)
    (y,) = on_leaves(db.linear, x, w, out_dtype=BF16, product_for=lambda x, w: kernel)
    assert kernel.call_args.args[3] is y


def test_a_matmul_hands_the_kernel_its_weight_transposed(x, w):
    (y,) = on_leaves(db.matmul, x, w.mT)
    assert_near(y, exact(x) @ exact(w).mT)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_gated_layer_activates_the_gate_alone(x, w, activation):
    up = varied("int8_row", 32, 8)
    (y,) = on_leaves(db.gated_linear, x, w, up, activation)
    assert_near(y, ACTIVATIONS[activation](exact(x) @ exact(w).mT) * (exact(x) @ exact(up).mT))


@pytest.mark.parametrize(("scheme", "scale"), [("int8_row", None), ("int8", torch.tensor([0.5]))])
def test_a_quantized_result_has_the_leaves_of_quantizing_and_a_scale_of_its_own(
    x, w, scheme, scale
):
    (values,) = on_leaves(db.linear, x, w)
    codes, scales = on_leaves(db.linear, x, w, out_scheme=scheme, out_scale=scale)
    expected = db.quantize(values, scheme, scale=scale)
    assert torch.equal(codes.view(torch.int8), expected.data) and torch.equal(
        scales, expected.scale
    )
    assert scale is None or scales.data_ptr() != scale.data_ptr()


def test_a_product_that_the_kernel_gives_up_on_leaves_the_call_to_the_general_run(x, w):
    spoiled = w._with(scale=w.scale * torch.inf)
    assert on_leaves(db.linear, x, spoiled) is None
    assert on_leaves(db.linear, x, spoiled, activation="relu") is None
    assert on_leaves(db.gated_linear, x, spoiled, w) is None
    assert on_leaves(db.gated_linear, x, w, spoiled) is None


@pytest.mark.parametrize(
    "options",
    [
        {"return_amax": True},
        {"out_dtype": E4M3},
        {"out_dtype": E4M3, "out_scale": 0.5},
        {"bias": torch.ones(3, 32)},
        {"bias": torch.ones(1)},
        {"bias": torch.ones(3, 1)},
    ],
)
def test_other_epilogues_have_no_shortcut(x, w, options):
    assert not isinstance(prepared(db.linear, x, w, **options)[0], RunWithShortcut)


def test_experts_have_no_shortcut(x):
    run, _ = prepared(db.grouped_linear, x[0], varied("int8_row", 1, 32, 8), torch.tensor([3]))
    assert not isinstance(run, RunWithShortcut)


def test_with_a_kernel_for_one_product_of_two_only_the_general_run_is_left(x, w):
    product_for = mock.Mock(side_effect=[multiply, None])
    run, _ = prepared(db.gated_linear, x, w, w, None, product_for=product_for)
    assert not isinstance(run, RunWithShortcut)
    assert_near(run((x, w, w, None), None)[0], (exact(x) @ exact(w).mT) ** 2)
