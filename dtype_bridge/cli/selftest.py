"""dtype-bridge selftest: each operator and scheme on the device at hand, against float64."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import dtype_bridge as db
from dtype_bridge.cli.output import print_table
from dtype_bridge.cli.selftest_cases import Case, operator_cases, random_values
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.selection import seconds
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.tensors.kernels.failures import cause_of
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.testing.exact import exact_values

_GAIN_TOLERANCE = 0.03
_REPEATS = 5
# By the bits of an element, the relative error of quantizing `random_values`, with room to spare.
_QUANTIZING_ERRORS = {8: 0.04, 6: 0.04, 4: 0.2}


@dataclasses.dataclass
class Row:
    """What is known of a case. One that raises keeps the fields that were filled by then."""

    case: str
    operator: str | None = None
    route: str | None = None  # What ran it, such as "cudnn", "triton" or "torch".
    native: bool | None = None  # Whether the kernel took the operands without dequantizing them.
    ok: bool = False
    error: float | None = None
    allowed: float | None = None
    seconds: float | None = None
    torch_seconds: float | None = None
    note: str = ""

    def judge(self, actual: Tensor, expected: Tensor, allowed: float) -> None:
        """Records the error, whether the case passes, and a note if it does not.

        `allowed` is the largest relative error. The gain, which is the multiple of `expected` that
        best fits `actual`, has to be near 1 too: a slightly wrong scale could pass as rounding.
        """
        if actual.shape != expected.shape:
            self.note = f"The shape is {tuple(actual.shape)}, not {tuple(expected.shape)}."
            return
        error = float((actual - expected).norm() / expected.norm())
        gain = float((actual * expected).sum() / expected.square().sum())
        self.error = error if math.isfinite(error) else None
        self.allowed = allowed
        self.ok = error <= allowed and abs(gain - 1) <= _GAIN_TOLERANCE
        if not self.ok:
            self.note = f"It is off by {error:.2g}, and is {gain:.2f} times the right result."

    def fail(self, note: str) -> None:
        """Marks the case as failed, with this note in place of any earlier one."""
        self.ok = False
        self.note = note


def _map_tensors(
    arguments: dict[str, Any], function: Callable[[Operand], Operand]
) -> dict[str, Any]:
    """Applies a function to the arguments that are tensors."""
    operand_types = Tensor, db.QuantizedTensor
    return {key: function(x) if isinstance(x, operand_types) else x for key, x in arguments.items()}


def _in_float64(x: Operand) -> Tensor:
    """Returns an operand's exact values. The int32 offsets of experts stay as they are."""
    return x if isinstance(x, Tensor) and x.dtype == torch.int32 else exact_values(x)


def _for_torch(x: Operand, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Moves exact values to the device, in the dtype in which torch's operator is timed."""
    assert isinstance(x, Tensor)
    return x.to(device, dtype if x.is_floating_point() else x.dtype)


def _test_operator(make: Callable[[], Case], device: torch.device, row: Row) -> None:
    """Runs one operator's case against its formula, times it and torch's, and fills in `row`.

    `make` builds the case. Its formula is a reference in plain torch, which runs in float64 on the
    operands' exact values.
    """
    case = make()
    row.operator = case.operator.__name__
    exact_arguments = _map_tensors(case.arguments, _in_float64)
    arguments = _map_tensors(case.arguments, lambda x: x.to(device))
    if case.out_scheme is not None:
        arguments["out_scheme"] = case.out_scheme

    result = case.operator(**arguments)
    # The cache of chosen kernels is emptied before each case, so its only entry is this call's.
    (kernel,) = [kernel for table in CACHE.choices for kernel in table.values()]
    row.route = kernel.route
    row.native = not kernel.candidate.upcast  # An upcast dequantizes the operands first.
    actual = exact_values(result)
    expected = case.formula(**exact_arguments)
    row.judge(actual, expected, case.allowed)

    # torch is timed on the same values, unquantized.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    torch_arguments = _map_tensors(
        exact_arguments, functools.partial(_for_torch, device=device, dtype=dtype)
    )
    torch_baseline = case.in_torch or case.formula
    row.seconds = seconds(lambda: case.operator(**arguments), device, _REPEATS)
    row.torch_seconds = seconds(lambda: torch_baseline(**torch_arguments), device, _REPEATS)


def _test_quantizing(scheme: str, device: torch.device, row: Row) -> None:
    """Checks that the codes stand for the input, equal the CPU's, and dequantize exactly.

    The results go in `row`, with the time of quantizing and that of torch's plain cast to FP8.
    """
    row.operator = "quantize"
    row.native = True
    row.route = "triton" if device.type == "cuda" else device.type
    x = random_values(512, 1024)
    on_device = x.to(device)
    q = db.quantize(on_device, scheme)
    values = exact_values(q)  # What the codes and scales stand for, in float64 on the CPU.
    row.judge(values, expected=x.double(), allowed=_QUANTIZING_ERRORS[db.info(q).bits])
    cpu_reference = exact_values(db.quantize(x, scheme))
    if not torch.equal(values, cpu_reference):
        row.fail("The codes or scales differ from the CPU's.")
    dequantized = q.dequantize(torch.float32).cpu().double()
    # `values` is float64. The tolerance covers float32's rounding of the products with the scales.
    if not torch.allclose(dequantized, values, rtol=2**-22, atol=0):
        row.fail("dequantize does not give the values of the codes.")
    row.seconds = seconds(lambda: db.quantize(on_device, scheme), device, _REPEATS)
    row.torch_seconds = seconds(lambda: on_device.to(torch.float8_e4m3fn), device, _REPEATS)


def _row(title: str, test: Callable[[Row], None]) -> Row:
    """Runs one case and returns its row. An error in the case is recorded, and not raised.

    The case also fails on a RuntimeWarning, which is how the library reports a kernel that failed.
    """
    row = Row(title)
    CACHE.forget()  # So each case chooses its own kernel, and gives its own warnings.
    with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
        try:
            test(row)
        except Exception as error:
            row.fail(cause_of(error))
    kernel_failures = [
        str(warning.message) for warning in caught or () if warning.category is RuntimeWarning
    ]
    if kernel_failures:
        row.fail(" ".join([*kernel_failures, row.note]).strip())
    return row


def _titled_tests(device: torch.device) -> list[tuple[str, Callable[[Row], None]]]:
    """Returns each case's title, and a function that runs it on the device and fills in a row."""
    tests: list[tuple[str, Callable[[Row], None]]] = []
    for scheme in PRESETS:
        tests.append((scheme, functools.partial(_test_quantizing, scheme, device)))
    for title, make_case in operator_cases():
        tests.append((title, functools.partial(_test_operator, make_case, device)))
    return tests


def report(name: str | None) -> dict[str, Any]:
    """Runs every case on the device of this name, and returns the JSON report.

    With no name, it takes the GPU if there is one.
    """
    if not name:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.empty(0, device=name).device  # This turns "cuda" into, say, "cuda:0".
    tests = _titled_tests(device)
    rows = []
    with progress("Testing", len(tests)) as advance:
        for title, test in tests:
            rows.append(_row(title, test))
            advance()
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "dtype_bridge": db.__version__,
        "torch": str(torch.__version__),
        "ok": all(row.ok for row in rows),
        "cases": [dataclasses.asdict(row) for row in rows],
    }


def _cells(row: Row) -> list[str | None]:
    """Returns a case's line of the table, with None for what is not known."""
    error = microseconds = speed = None
    if row.error is not None:
        error = f"{row.error:.1e}"
    if row.seconds and row.torch_seconds:
        microseconds = f"{row.seconds * 1e6:,.0f}"
        speed = f"{row.torch_seconds / row.seconds:.2f}x"
    result = "ok" if row.ok else "MISMATCH"
    return [row.operator, row.case, row.route, result, error, microseconds, speed, row.note]


def print_report(report: dict[str, Any]) -> None:
    """Prints what `report` returned as a table, and then how many cases pass."""
    rows = [Row(**fields) for fields in report["cases"]]
    headings = "operator", "case", "route", "result", "error", "microseconds", "over torch", ""
    print_table(map(_cells, rows), headings)
    print(f"{sum(row.ok for row in rows)} of {len(rows)} cases pass on {report['device']}.")
