"""What the torch route asks of torch on each GPU, judged by stand-ins with torch's CUDA rules."""

import itertools

import described
import dry_run
import pytest
import torch
from cases import BF16, LAYER_PAIRS, expert_layers, gated_layers, linears, meta
from hypothesis import given, settings
from hypothesis import strategies as st

import dtype_bridge as db
from dtype_bridge.graphs import routes
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.gpus import USUAL_GPUS


def runs_of(graph, gpus=USUAL_GPUS):
    problem, found = graph._problem, {}
    for gpu in gpus:
        for candidate in routes.torch.candidates(problem.bucketed, described.target(gpu)):
            found[candidate.name] = next(candidate.kernels()).prepare(problem)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("problems", [linears, gated_layers, expert_layers])
@pytest.mark.parametrize("pair", LAYER_PAIRS, ids=str)
@settings(max_examples=1 + settings().max_examples // 20)
@given(st.data())
def test_every_offer_is_accepted_by_each_torch_and_is_right(problems, pair, data):
    case = data.draw(problems(pair))
    operands = call_of(case.function, *case.operands, **case.options).operands
    for gpu, version in itertools.product(USUAL_GPUS, ["2.11.0", "2.14.1"]):
        with dry_run.torch_on(gpu, version):
            for name, run in runs_of(case.graph, [gpu]).items():
                if name != "reference" or (gpu, version) == ("a100", "2.11.0"):
                    case.assert_right(run(operands, None)[0], widened=name != "reference")


def test_one_row_that_was_a_column_reaches_the_experts():
    x, w, offsets = (
        torch.randn(16, 1).to(BF16).mT,
        torch.randn(1, 8, 16).to(BF16),
        torch.tensor([1]),
    )
    run = runs_of(db.graph(db.grouped_linear, x, w, offsets), ["h100"])["native"]
    torch.testing.assert_close(run((x, w, offsets, None), None)[0], x @ w[0].mT)


@pytest.mark.newest_torch  # Its scaled_mm runs on the CPU.
@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "int8_row"])
@pytest.mark.parametrize("rows", [1, 70])
def test_the_native_call_is_right(scheme, rows):
    x, w = (db.quantize(torch.randn(n, 64).to(BF16) * torch.rand(n, 1), scheme) for n in (rows, 32))
    bias = torch.randn(32).to(BF16)
    (y,) = runs_of(db.graph(db.linear, x, w, bias))["native"]((x, w, bias, None, None), None)
    torch.testing.assert_close(y, x.dequantize() @ w.dequantize().mT + bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("x", "w", "gpus"),
    [
        (BF16, BF16, USUAL_GPUS),
        ("fp8_row", "fp8_row", ("l40s", "h100", "b200", "rtx5090")),
        ("fp8_group", "fp8_block", ("h100",)),
        ("mxfp8", "mxfp8", ("b200", "rtx5090")),
        ("nvfp4", "nvfp4", ("b200", "rtx5090")),
        (BF16, "nvfp4", ()),
    ],
)
def test_it_is_native_on_the_cards_that_torch_documents(x, w, gpus):
    graph = db.graph(db.linear, meta(x, 3, 256), meta(w, 256, 256))
    assert tuple(gpu for gpu in USUAL_GPUS if "native" in runs_of(graph, [gpu])) == gpus


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("batch_dims", [0, 1])
def test_block_scaled_experts_reach_torchs_grouped_operator(scheme, swizzle, batch_dims):
    x = db.quantize(torch.randn(150, 384).mul(torch.rand(150, 1)).to(BF16), scheme, swizzle=swizzle)
    stack = torch.randn(4, 128, 384).mul(torch.rand(4, 1, 1)).to(BF16)
    w = db.quantize(stack, scheme, batch_dims=batch_dims, swizzle=swizzle)
    offsets = torch.tensor([3, 3, 140, 145])
    with dry_run.on("b200", compiles=False):
        y = db.grouped_linear(x, w, offsets, route="torch", strict=True)
    expected = db.grouped_linear(x, w, offsets)
    torch.testing.assert_close(y, expected, atol=0.05, rtol=0.01)
    assert not y[145:].any()
