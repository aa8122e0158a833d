"""Every operator, a converted layer and a graph, down the GPU path of each described GPU."""

import copy
import functools

import dry_run
import pytest
import torch
from cases import BF16, Case, exact, fused
from helpers import assert_same_quantized, assert_same_values, sqnr
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.gpus import USUAL_GPUS

pytestmark = [
    pytest.mark.driver,
    pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning"),
]


def random(scheme, *shape, **options):
    """Its rows differ in size, so that a scale in the wrong place shows."""
    values = (torch.randn(shape) * (0.5 + torch.rand(*shape[:-1], 1))).to(BF16)
    return values if scheme is None else db.quantize(values, scheme, **options)


def linear(input_scheme, weight_scheme, rows, **options):
    operands = random(input_scheme, rows, 256), random(weight_scheme, 128, 256), random(None, 128)
    return Case(db.linear, operands, options, fused(functional.linear, options.get("activation")))


def batched_matmul():
    operands = random("int8_row", 2, 40, 64), random("int8_row", 2, 32, 64).mT
    return Case(db.matmul, operands, {}, fused(torch.matmul))


def gated_linear():
    def reference(x, gate, up):
        sizes = (x.abs() @ gate.abs().mT) * (x @ up.mT).abs() + (x @ gate.mT).abs() * (
            x.abs() @ up.abs().mT
        )
        return functional.silu(x @ gate.mT) * (x @ up.mT), sizes

    operands = [random("fp8_row", rows, 256) for rows in (5, 128, 128)]
    return Case(db.gated_linear, operands, {}, reference)


def experts(input_scheme, weight_scheme):
    def reference(x, w, offsets):
        weight_of_each_row = w[torch.tensor([0] * 3 + [2] * 17)]
        return fused(lambda a, b: (b @ a[..., None])[..., 0])(x, weight_of_each_row)

    x, w = random(input_scheme, 20, 256), random(weight_scheme, 3, 128, 256, batch_dims=1)
    return Case(db.grouped_linear, (x, w, torch.tensor([3, 3, 20])), {}, reference)


def attention(scheme, queries):
    def reference(q, k, v):
        weights = (q @ k.mT / 128**0.5).softmax(-1)
        return weights @ v, weights @ v.abs() * 2

    q, k = random(scheme, 1, 2, queries, 128), random(scheme, 1, 1, 150, 128)
    return Case(db.attention, (q, k, random(scheme, 1, 1, 150, 128, axis=-2)), {}, reference)


def convolution(function, reference, scheme):
    operands = random(scheme, 2, 32, 9, 9), random(scheme, 32, 32, 3, 3)
    return Case(function, operands, {"activation": "relu"}, fused(reference, "relu"))


CASES = {
    "bf16": functools.partial(linear, None, None, 5),
    "weight-only": functools.partial(linear, None, "nvfp4", 1),
    "fp8_row": functools.partial(linear, "fp8_row", "fp8_row", 5),
    "fp8_row to float32": functools.partial(
        linear, "fp8_row", "fp8_row", 5, activation="silu", out_dtype=torch.float32
    ),
    "fp8_block": functools.partial(linear, "fp8_group", "fp8_block", 5),
    "nvfp4": functools.partial(linear, "nvfp4", "nvfp4", 5),
    "mxfp8 in and out": functools.partial(linear, "mxfp8", "mxfp8", 5, out_scheme="mxfp8"),
    "matmul": batched_matmul,
    "gated_linear": gated_linear,
    "fp8 experts": functools.partial(experts, "fp8_row", "fp8_row"),
    "weight-only experts": functools.partial(experts, None, "mxfp4"),
    "attention": functools.partial(attention, "fp8", 1),
    "conv": functools.partial(convolution, db.conv, functional.conv2d, "fp8"),
    "conv_transpose": functools.partial(
        convolution, db.conv_transpose, functional.conv_transpose2d, None
    ),
}


# Each case runs on GPUs whose abilities for it differ.
GPUS_OF_CASES = {
    "bf16": "a10 h200 gb200",
    "weight-only": "a100 l40s h100 b200 rtx5090",
    "fp8_row": "a100 l40s h100 b200 rtx5090",
    "fp8_row to float32": "l40s h200 b200",
    "fp8_block": "a10 l40s h100 b200",
    "nvfp4": "h100 gb200 rtx5090",
    "mxfp8 in and out": "h100 b200 rtx5090",
    "matmul": "a100 h100 b200",
    "gated_linear": "a100 h100 rtx5090",
    "fp8 experts": "l40s h100 b200",
    "weight-only experts": "a10 h100 rtx5090",
    "attention": "a100 l40s h100 b200 rtx5090",
    "conv": "a100 h100 b200",
    "conv_transpose": "l40s gb200",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "name"), [(gpu, name) for name in CASES for gpu in GPUS_OF_CASES[name].split()]
)
def test_an_operator_is_right(gpu, name):
    case = CASES[name]()
    with dry_run.on(gpu):
        result = case.run("cpu")
    case.assert_right(result, widened=True, coarse=case.fp8_step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "scheme"),
    [("a100", "fp8"), ("a10", "nvfp4"), ("l40s", "fp8_block"), ("h100", "fp8"), ("h200", "nvfp4"),
     ("b200", "nvfp4"), ("gb200", "fp8_block"), ("rtx5090", "nvfp4")],
)  # fmt: skip
def test_quantizing_gives_the_bits_of_the_cpu(gpu, scheme):
    x = random(None, 70, 256)
    with dry_run.on(gpu) as launches:
        q = db.quantize(x, scheme)
        values = q.dequantize()
    assert {kernel.name for kernel in launches.triton} >= {"quantize", "dequantize"}
    assert_same_quantized(q, db.quantize(x, scheme))
    assert_same_values(values, q.dequantize())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "scheme"),
    [("a100", "fp8_row"), ("l40s", "fp8_row"), ("h100", "fp8_row"), ("h100", "nvfp4"),
     ("b200", "nvfp4"), ("rtx5090", "nvfp4")],
)  # fmt: skip
def test_a_converted_layer_gives_what_it_gives_on_the_cpu(gpu, scheme):
    layer, x = torch.nn.Linear(256, 128, dtype=BF16), random(None, 5, 256)
    expected = db.models.convert(copy.deepcopy(layer), scheme, activations=scheme)(x)
    with dry_run.on(gpu), torch.inference_mode():
        y = db.models.convert(layer, scheme, activations=scheme)(x)
    assert sqnr(expected, y) > 40


@pytest.mark.slow
@pytest.mark.parametrize("gpu", USUAL_GPUS)
def test_a_graph_takes_the_route_that_check_names(gpu):
    case = linear("fp8_row", "fp8_row", 5, activation="silu")
    with dry_run.on(gpu) as launches:
        route = case.graph.check(gpu).route
        result = case.graph(*case.operands)
    case.assert_right(result, widened=True)
    ran_triton = any(kernel.name == "multiply" for kernel in launches.triton)
    assert (bool(launches.cudnn), ran_triton) == (route == "cudnn", route == "triton")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", USUAL_GPUS)
def test_a_users_own_graph_is_right(gpu):
    x, w = random("fp8_row", 128, 256), random("fp8_row", 128, 256)
    with dry_run.on(gpu):
        graph = db.pygraph(gpu)
        y = graph.relu(db.cudnn_matmul(graph, x, w.mT))
        y.set_output(True).set_data_type(db.library_type(BF16)).set_name("y")
        result = db.compile(graph)(a=x, b=w.mT)["y"]
    assert sqnr((exact(x) @ exact(w).mT).relu(), result[0]) > 45
