"""The first-use check accepts right kernels, rejects wrong ones, and needs little memory."""

import pytest
import torch
from cases import BF16, every_problem, exact, meta
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import dtype_bridge as db
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.runtime import probe

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def times(y, gain):
    if not isinstance(y, db.QuantizedTensor):
        return db.cast(y.double() * gain, y.dtype)
    values = (y.dequantize(torch.float32) * gain).to(y.dtype)
    return db.quantize(values, y.scheme, y.axis, swizzle=y.swizzled)


def fault_of(graph, change=lambda results: results):
    """Of a kernel that computes the whole problem in float64, and then changes its results."""
    problem = graph._problem

    def run(operands):
        exact = reference_arithmetic(torch.float64)
        return change(problem.operator.compute(problem.options, operands, exact))

    return probe.fault_on_seeded_operands(run, problem, CPU, tf32=False)


@pytest.mark.slow
@pytest.mark.parametrize("problems", every_problem()[::3])
@settings(max_examples=1 + settings().max_examples // 40)
@given(st.data())
def test_it_accepts_the_right_result_and_rejects_zeros(problems, data):
    graph, seen = data.draw(problems).graph, []
    assert fault_of(graph, lambda results: seen.append(results[0]) or results) is None
    if any(exact(y).any() for y in seen):
        assert fault_of(graph, lambda results: [times(results[0], 0), *results[1:]])


def layer(rows=300, columns=400, **options):
    return db.graph(db.linear, meta("nvfp4", rows, 256), meta("nvfp4", columns, 256), **options)


def heads(queries, keys, is_causal):
    k = meta("fp8", 2, 2, keys, 64)
    return db.graph(db.attention, meta("fp8", 2, 6, queries, 64), k, k, is_causal)


def experts():
    w, offsets = meta("mxfp8", 30, 200, 64, batch_dims=1), meta(torch.int32, 30)
    return db.graph(db.grouped_linear, meta("mxfp8", 300, 64), w, offsets, meta(BF16, 30, 200))


GRAPHS = {
    "linear": layer,
    "one value": lambda: layer(1, 1),
    "fp4 output": lambda: layer(out_scheme="nvfp4"),
    "int8 output": lambda: layer(out_scheme="int8"),
    "fp8 output": lambda: layer(out_dtype="fp8", out_scale=1.0, return_amax=True),
    "gated": lambda: db.graph(db.gated_linear, meta(BF16, 3, 200, 64), *[meta("fp8", 300, 64)] * 2),
    "batched": lambda: db.matmul_graph(meta("fp8", 3, 1, 200, 32), meta("fp8", 4, 32, 200)),
    "experts": experts,
    "decoding": lambda: heads(1, 8192, "bottom_right"),
    "causal": lambda: heads(400, 400, True),
    "more queries than keys": lambda: heads(400, 150, True),
    "end of a sequence": lambda: heads(300, 500, "bottom_right"),
    "conv": lambda: db.conv_graph(meta("fp8", 5, 8, 6, 6), meta("fp8", 200, 8, 3, 3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_a_sample_shows_zeros_and_a_gain_of_a_tenth(name):
    graph = GRAPHS[name]()
    assert fault_of(graph) is None
    for gain in 0, 1.1:
        assert fault_of(graph, lambda results, gain=gain: [times(results[0], gain), *results[1:]])


def test_a_wrong_amax_is_rejected():
    graph = layer(return_amax=True)
    assert "amax" in fault_of(graph, lambda results: [results[0], results[1] * 1.1])


@pytest.mark.slow
def test_right_bfloat16_arithmetic_passes_with_a_result_of_one_value():
    def in_bfloat16(operands):
        return [(operands[0].double() @ operands[1].dequantize().double().mT).to(BF16)]

    for depth in range(128, 4097, 256):
        problem = db.graph(db.linear, meta(BF16, 1, depth), meta("nvfp4", 1, depth))._problem
        assert probe.fault_on_seeded_operands(in_bfloat16, problem, CPU, tf32=False) is None


def test_sums_that_overflow_on_both_sides_agree():
    x = meta(torch.int8, 8, 2**17)
    assert fault_of(db.graph(db.linear, x, x, out_dtype=torch.float16)) is None


class LargestAllocation(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize(
    ("operator", "operands", "most"),
    [
        (db.linear, lambda: (meta(BF16, 8192, 8192), meta("nvfp4", 2**17, 8192)), 8 << 20),
        (db.attention, lambda: (*[meta("fp8", 1, 32, 2**17, 128)] * 3, True), 80 << 20),
    ],
)
def test_the_reference_stays_small_however_large_the_problem_is(operator, operands, most):
    problem = db.graph(operator, *operands())._problem
    samples, y = problem.samples, problem.outputs[0].empty(torch.device("meta"))
    with LargestAllocation() as largest:
        probe._compare_parts(problem, samples, y)
    assert 0 < largest.nbytes <= most
