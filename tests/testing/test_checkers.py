"""Whatever judges a result, in the package or in these tests, rejects zeros and a gain of 10%."""

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import assert_float32_product, attentions, every_problem, exact
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from strategies import quantize_calls, repeatably

import dtype_bridge as db
from dtype_bridge.checkpoints import verification
from dtype_bridge.cli import selftest, selftest_cases
from dtype_bridge.tensors.base import QuantizedBase
from dtype_bridge.testing.exact import exact_values

GAINS = 0.0, 1.1
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def times(y, gain):
    if not isinstance(y, db.QuantizedTensor):
        return db.cast(y.double() * gain, y.dtype)
    return db.quantize(y.dequantize(torch.float32) * gain, y.scheme, y.axis)


@pytest.mark.slow
@pytest.mark.parametrize("problems", [*every_problem()[::5], *map(attentions, ["nvfp4", "mxfp8"])])
@settings(max_examples=6)
@given(st.data())
def test_the_tests_own_checker_at_its_loosest(problems, data):
    case = data.draw(problems)
    result = case.run("cpu")
    y, *amax = result if isinstance(result, tuple) else [result]
    # A gain cannot be told from rounding in a few values, or in values that saturate.
    unsaturated = "out_scale" not in case.options and db.info(y).bits > 4
    for gain in GAINS if unsaturated and exact(y).count_nonzero() >= 1024 else GAINS[:1]:
        assume(exact(y).count_nonzero() >= 8)
        wrong = (times(y, gain), *amax) if amax else times(y, gain)
        with pytest.raises(AssertionError):
            case.assert_right(wrong, widened=True, coarse=case.fp8_step)


@pytest.mark.parametrize("gain", GAINS)
def test_the_checker_of_the_cpu_route(gain):
    x, w = torch.randn(3, 64), db.quantize(torch.randn(8, 64), "nvfp4")
    with pytest.raises(AssertionError):
        assert_float32_product(db.linear(x, w) * gain, x, w)


@pytest.mark.parametrize("gain", GAINS)
def test_the_verifier_of_checkpoints(gain):
    weight = torch.randn(64, 64)
    findings = db.checkpoints.Verification(
        "right", weights_sqnr=verification._sqnr(weight, weight * gain)
    )
    assert verification._judged(findings).status == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("gain", GAINS)
def test_every_case_of_the_selftest(gain, monkeypatch):
    def spoiled(values):
        is_operand = any(values is x for case in cases for x in case.arguments.values())
        return exact_values(values) * (1 if is_operand else gain)

    cases = [make() for _, make in selftest_cases.operator_cases()]
    monkeypatch.setattr(selftest, "operator_cases", lambda: [("", lambda c=c: c) for c in cases])
    monkeypatch.setattr(selftest, "exact_values", spoiled)
    monkeypatch.setattr(selftest, "seconds", lambda *_: 1.0)
    rows = selftest.report("cpu")["cases"]
    assert len(rows) > 60 and not any(row["ok"] for row in rows)
    assert all(row["error"] is not None for row in rows)


@pytest.mark.slow
def test_a_selftest_case_that_raises_does_not_end_the_run(monkeypatch):
    def refuse():
        raise ValueError("scaled_mm refuses this")

    first = next(selftest_cases.operator_cases())
    monkeypatch.setattr(selftest, "operator_cases", lambda: [("refused", refuse), first])
    *_, refused, last = selftest.report("cpu")["cases"]
    assert (refused["ok"], last["ok"]) == (False, True) and "refuses this" in refused["note"]


def test_the_selftests_oracle_does_not_run_our_kernels(monkeypatch):
    q = db.QuantizedTensor(
        torch.tensor([[0x21, 0xF7]], dtype=torch.uint8),
        torch.tensor([[128]], dtype=torch.uint8),
        "mxfp4",
    )
    monkeypatch.delattr(QuantizedBase, "dequantize")
    assert exact_values(q).tolist() == [[1.0, 2.0, 12.0, -12.0]]


@pytest.mark.slow
@given(quantize_calls(most=2000))
def test_the_oracle_reads_every_layout_as_dequantize_does(call):
    q = repeatably(*call)
    names = [db.info(kind).name for kind in (q.scheme.element, q.scheme.scale)]
    assume(all("int" in name or hasattr(ml_dtypes, name) or hasattr(np, name) for name in names))
    values, expected = exact_values(q).clamp(-3e38, 3e38), q.dequantize(torch.float64)
    torch.testing.assert_close(
        values, expected.clamp(-3e38, 3e38), rtol=1e-6, atol=1e-37, equal_nan=True
    )
