"""The first-use check accepts right kernels, rejects wrong ones, and needs little memory."""

import math
from unittest import mock

import pytest
import torch
from cases import BF16, E4M3, every_problem, exact, meta
from hypothesis import given, settings
from hypothesis import strategies as st
from operator_calls import blank, computed, integers, problem_of, refusal
from torch.utils._python_dispatch import TorchDispatchMode

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.runtime import probe
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.seeded import seeded_operands

F32 = torch.float32


@pytest.mark.parametrize(
    ("kinds", "options", "tf32", "expected"),
    [
        ((F32, F32), {}, False, 1e-4 + 2**-24),
        ((torch.float64,) * 2, {"out_dtype": BF16}, False, 1e-4 + 2**-8),
        ((F32, F32), {}, True, 0.015 + 2**-24),
        ((BF16, BF16), {}, False, 0.015 + 2**-8),
        ((F32, "fp8"), {"out_scheme": "mxfp4"}, False, 0.015 + 2**-2),
        ((F32, F32), {"out_scheme": "int8", "return_amax": True}, False, 1e-4 + 16 / 127),
        ((torch.int8, torch.int8), {}, True, 1e-4 + 16 / (2**31 - 1)),
    ],
)
def test_the_tolerance_adds_the_rounding_of_operands_and_of_results(kinds, options, tf32, expected):
    problem = problem_of(db.linear, *[meta(kind, 3, 32) for kind in kinds], **options)
    assert probe.tolerance(problem, tf32) == pytest.approx(expected)


def test_the_tolerance_adds_the_operators_own():
    problem = problem_of(db.attention, *[meta("fp8", 1, 1, 3, 32)] * 3)
    assert probe.tolerance(problem, tf32=False) == pytest.approx(0.015 + 2**-8 + 2**-3 * 2 / 3)


def fault_in(call, *results, allowed=0.01):
    """Of a kernel that gives these results for the call's own operands."""
    problem = Problem.of(*call[:3])
    with mock.patch.object(probe, "tolerance", return_value=allowed):
        return probe.fault_on_own_operands(lambda _: list(results), problem, call.operands, False)


def giving(values, **options):
    """A call whose result is this row of values."""
    return call_of(db.linear, torch.ones(1), values[:, None], **options)


THREES, SIGNS = torch.full((100,), 3.0), torch.tensor([1.0, -1] * 50)
FIRST = torch.eye(100)[0]


@pytest.mark.parametrize(
    ("factors", "allowed", "fault"),
    [
        (1, 0, None),
        (1 + SIGNS / 8, 1 / 8 + 1e-9, None),
        (1 + SIGNS / 8, 0.124, "its result is off by 0.12, where rounding explains 0.12"),
        (1 + FIRST * 0.39, 0.1, None),
        (1 - FIRST * 0.44, 0.1, "its result is off by 0.11, where rounding explains 0.1"),
        (math.nan, 0.1, "its result is off by inf, where rounding explains 0.1"),
        # The gain may be off by 0.04, and by three tenths of the error of these 100 values.
        (1.056, 0.5, None),
        (1.058, 0.5, "its result is 1.06 times the right one"),
        (0.942, 0.5, "its result is 0.94 times the right one"),
        (1.16 + SIGNS * 0.4, 0.5, None),
        (1.18 + SIGNS * 0.4, 0.5, "its result is 1.18 times the right one"),
    ],
)
def test_values_may_be_off_by_their_rounding_but_not_by_a_factor(factors, allowed, fault):
    assert fault_in(giving(THREES), THREES * factors, allowed=allowed) == fault


@pytest.mark.parametrize(
    "results",
    [[THREES[:99]], [THREES.half()], [THREES, THREES[0]], [], [db.quantize(THREES, "fp8")]],
)
def test_results_of_another_number_shape_or_type_are_rejected(results):
    assert fault_in(giving(THREES), *results).endswith("of [((100,), torch.float32, None)]")


@pytest.mark.parametrize(
    ("amax", "is_right"),
    [(5.0, True), (6.25, True), (3.75, True), (6.3, False), (3.7, False), (math.nan, False)],
)
def test_an_amax_may_be_off_by_twice_the_tolerance(amax, is_right):
    y = torch.tensor([3.0, -5])
    fault = fault_in(giving(y, return_amax=True), y, torch.tensor(amax), allowed=0.125)
    assert fault == (None if is_right else f"its amax is {amax:.3g}, but its output reaches 5")


@pytest.mark.parametrize(
    ("options", "ceiling"),
    [
        ({"out_dtype": E4M3}, 448),
        ({"out_dtype": E4M3, "out_scale": 0.25}, 112),
        ({"out_scheme": "nvfp4", "out_scale": 0.25}, 6 * 448 / 4),
    ],
)
def test_an_amax_may_exceed_an_output_only_if_that_saturates(options, ceiling):
    for largest, is_right in (ceiling * 4, True), (ceiling * 6 / 7, False):
        call = giving(torch.full((16,), float(largest)), return_amax=True, **options)
        fault = fault_in(call, computed(call), torch.tensor(ceiling * 4.0))
        assert fault is None if is_right else fault.startswith(f"its amax is {ceiling:.3g},")


@pytest.mark.parametrize(
    ("gain", "is_right"), [(1, True), (1.125, True), (0.87, False), (math.nan, False)]
)
def test_a_norms_total_is_checked_too(gain, is_right):
    call = call_of(db.rms_norm, THREES, residual=THREES / 3)
    fault = fault_in(call, torch.ones(100), (THREES + 1) * gain, allowed=0.125)
    assert fault == (None if is_right else "its total is not that of its operands")


@pytest.mark.parametrize(
    "options",
    [{}, {"out_dtype": BF16}, {"out_scale": 0.5}, {"out_scheme": "mxfp8"}, {"out_dtype": E4M3}],
)
def test_a_part_has_the_type_of_the_whole_though_its_operands_are_dequantized(options):
    x, w = integers(3, 32, dtype=E4M3), db.quantize(torch.randn(5, 32), "fp8")
    call = call_of(db.linear, x, w, **options)
    assert fault_in(call, computed(call), allowed=1e-6) is None


@pytest.mark.parametrize("values", [THREES * 0, THREES * math.nan])
def test_operands_that_prove_nothing_leave_the_kernel_unchecked(values):
    with refusal("There is no memory to check the kernel for linear(", torch.OutOfMemoryError):
        fault_in(giving(values), values)


@pytest.mark.parametrize(("columns", "rounds"), [(1, 32), (5, 7), (31, 2), (32, 1), (200, 1)])
def test_a_small_result_is_computed_again_until_there_are_32_values(columns, rounds):
    problem, inputs = problem_of(db.linear, blank(8), blank(columns, 8)), []

    def run(operands):
        assert not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        inputs.append(tuple(operands[0].tolist()))
        return [operands[1] @ operands[0]]

    with torch.autocast("cpu"):
        assert probe.fault_on_seeded_operands(run, problem, CPU, tf32=False) is None
        assert len(set(inputs)) == len(inputs) == rounds
        assert (
            probe.fault_on_own_operands(run, problem, seeded_operands(problem, CPU), False) is None
        )


def test_a_fault_in_the_last_part_is_found_and_equal_zeros_are_none():
    graph = db.graph(db.linear, blank(2, 8), blank(400, 8))
    assert "off by" in fault_of(graph, lambda results: [results[0] * (torch.arange(400) < 399)])
    assert fault_of(db.graph(db.linear, blank(8, 0), blank(8, 0))) is None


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
@pytest.mark.parametrize("problems", every_problem()[::6])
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


@pytest.mark.slow
def test_right_bfloat16_arithmetic_passes_with_a_result_of_one_value():
    def in_bfloat16(operands):
        return [(operands[0].double() @ operands[1].dequantize().double().mT).to(BF16)]

    for depth in range(128, 4097, 512):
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


@pytest.mark.slow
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
