import json
import math
import warnings

import pytest
import torch
from commands import run

from dtype_bridge.cli import selftest, selftest_cases
from dtype_bridge.testing.exact import exact_values


@pytest.mark.slow
def test_selftest_passes_on_the_cpu():
    report = json.loads(run("selftest", "--json"))
    assert report["ok"]
    assert all(name in json.dumps(report) for name in ("attention", "grouped", "gated"))


@pytest.mark.slow
def test_every_case_sees_a_gain_of_a_tenth(monkeypatch):
    def spoiled(values):
        is_operand = any(values is x for case in cases for x in case.arguments.values())
        return exact_values(values) * (1 if is_operand else 1.1)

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


@pytest.mark.parametrize(
    ("actual", "allowed", "error", "ok"),
    [
        ([3.0, 4.0], 0.0, 0.0, True),
        ([3.4, 3.7], 0.11, 0.1, True),
        ([3.4, 3.7], 0.09, 0.1, False),
        ([3.06, 4.08], 1.0, 0.02, True),
        ([2.88, 3.84], 1.0, 0.04, False),
        ([0.0, 0.0], 1.0, 1.0, False),
        ([math.nan, 4.0], 1.0, None, False),
        ([3.0], 1.0, None, False),
    ],
)
def test_a_result_is_judged_by_its_error_and_its_gain(actual, allowed, error, ok):
    row = selftest.Row("a")
    row.judge(torch.tensor(actual), torch.tensor([3.0, 4.0]), allowed)
    assert (row.error, row.ok, not row.note) == (pytest.approx(error, abs=1e-6), ok, ok)


@pytest.mark.parametrize(("category", "ok"), [(RuntimeWarning, False), (UserWarning, True)])
def test_a_dropped_kernel_fails_its_case(category, ok):
    def case(row):
        row.ok = True
        warnings.warn("dropped", category, stacklevel=1)

    assert selftest._row("a", case).ok == ok


def test_a_line_has_the_time_and_the_speed_over_torch(capsys):
    timed = {"case": "a", "ok": True, "error": 0.002, "seconds": 0.004, "torch_seconds": 0.01}
    selftest.print_report({"device": "cpu", "cases": [timed, {"case": "b", "seconds": 1.0}]})
    _, first, second, total = capsys.readouterr().out.splitlines()
    assert first.split() == ["-", "a", "-", "ok", "2.0e-03", "4,000", "2.50x"]
    assert "MISMATCH" in second and total == "1 of 2 cases pass on cpu."
