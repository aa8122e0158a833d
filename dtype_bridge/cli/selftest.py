"""dtype-bridge selftest: each operator and scheme on the device at hand, against float64."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import dtype_bridge as db
from dtype_bridge.cli import problems
from dtype_bridge.cli.output import print_table
from dtype_bridge.graphs import probe, selection
from dtype_bridge.graphs.cards import target_on
from dtype_bridge.graphs.operator import reference_arithmetic, widened
from dtype_bridge.graphs.selection import seconds
from dtype_bridge.models.progress import progress
from dtype_bridge.tensors.kernels import operators, reference
from dtype_bridge.tensors.quantized import tensors_of
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.storage import as_bytes

Row = dict[str, Any]
_LAYER, _TOKEN, _EXPERTS = [200, 1024, 1024], [1, 1024, 1024], [8, 200, 256, 512]
_NATIVE = "bf16", "fp8_row", "mxfp8", "nvfp4"


def _graphs() -> Iterator[tuple[str, Callable[[], db.Graph]]]:
    case = functools.partial
    for scheme in ("bf16", *PRESETS):
        weights = "fp8_block" if scheme == "fp8_group" else scheme
        yield f"{scheme} x {weights}", case(problems.linear, _LAYER, scheme, weights, True, False)
    for scheme in PRESETS:
        yield (
            f"bf16 x {scheme}, one row",
            case(problems.linear, _TOKEN, "bf16", scheme, False, False),
        )
    for scheme in _NATIVE:
        yield (
            f"{scheme}, gelu and residual",
            case(problems.linear, _LAYER, scheme, None, True, True, activation="gelu"),
        )
        yield scheme, case(problems.gated_linear, _LAYER, scheme, None)
        yield scheme, case(problems.grouped_linear, _EXPERTS, scheme, None, False)
    yield "bf16 x nvfp4", case(problems.grouped_linear, _EXPERTS, "bf16", "nvfp4", True)
    for scheme in ("mxfp8", "nvfp4"):
        yield (
            f"{scheme} in and out",
            case(problems.linear, _LAYER, scheme, None, False, False, out_scheme=scheme),
        )
    for scheme in ("bf16", "fp8", "mxfp8"):
        yield f"{scheme}, causal", case(problems.attention, [2, 8, 200, 128], scheme, 2, None, True)
        yield (
            f"{scheme}, one query",
            case(problems.attention, [2, 8, 1, 128], scheme, 2, 300, False),
        )
    for scheme, transposed in (("bf16", False), ("fp8", False), ("int8", False), ("bf16", True)):
        layer = case(problems.conv, "8x64x28x28", "64x64x3x3", scheme, None, True, {"padding": "1"})
        yield scheme, case(layer, groups=1, transposed=transposed, activation="relu")
    yield "bf16, batched", case(problems.matmul, [4, 200, 256, 256], "bf16", None, False)


def _operator_row(make: Callable[[], db.Graph], device: torch.device) -> Row:
    graph = make()
    problem = graph._problem
    operator, options, operands = (
        problem.operator,
        problem.options,
        probe.operands_for(problem, device),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = graph(*operands)
    on_cpu = tree_map_only(torch.Tensor, lambda t: as_bytes(t).cpu().view(t.dtype), operands)
    expected = operator.compute(options, on_cpu, reference_arithmetic(torch.float64))
    target = target_on(device, operator.backend)
    error, allowed = (
        probe.error_of([result], expected),
        probe.tolerance(problem, target.settings.tf32),
    )
    choice = selection.choose(problem, target, selection.Policy())
    dropped = [str(w.message) for w in caught if w.category is RuntimeWarning]

    # torch's own operator, on the same values held wide.
    dtype, factors = (
        torch.float32 if device.type == "cpu" else torch.bfloat16,
        operator.factors(operands),
    )
    wide = tuple(widened(x, dtype) if any(x is f for f in factors) else x for x in operands)
    theirs = reference_arithmetic(dtype)
    times = [
        seconds(run, device, 5)
        for run in (lambda: graph(*operands), lambda: operator.compute(options, wide, theirs))
    ]
    return {
        "operator": operator.name, "route": choice.route, "native": not choice.offer.widening,
        "error": error, "allowed": allowed, "ok": error <= allowed and not dropped,
        "seconds": times[0], "torch_seconds": times[1], "note": " ".join(dropped),
    }  # fmt: skip


def _quantize_row(scheme: str, device: torch.device) -> Row:
    """Bit for bit against the reference kernels on the CPU, beside torch's plain cast to FP8."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(512, 1024, generator=generator) * torch.randn(512, 1, generator=generator).exp()
    x, moved = x.bfloat16(), x.bfloat16().to(device)
    with operators.using(reference):
        expected = db.quantize(x, scheme)
        wanted = [*tensors_of(expected), expected.dequantize()]
    q = db.quantize(moved, scheme)
    pairs = [
        (a, b)
        for a, b in zip([*tensors_of(q), q.dequantize()], wanted, strict=True)
        if a is not None and b is not None
    ]
    wrong = sum(int((as_bytes(a).cpu() != as_bytes(b)).sum()) for a, b in pairs)
    times = [
        seconds(run, device, 5)
        for run in (lambda: db.quantize(moved, scheme), lambda: moved.to(torch.float8_e4m3fn))
    ]
    return {
        "operator": "quantize", "route": "triton" if device.type == "cuda" else device.type,
        "native": True,
        "error": wrong / x.numel(), "allowed": 0.0, "ok": not wrong,
        "seconds": times[0], "torch_seconds": times[1], "note": "",
    }  # fmt: skip


def _row(title: str, case: Callable[[], Row]) -> Row:
    """A case that raises is a row that failed, so that the others still run."""
    try:
        with torch.no_grad():
            return {"case": title} | case()
    except (db.DTypeBridgeError, RuntimeError) as error:
        return {"case": title, "ok": False, "note": f"{type(error).__name__}: {error}"}


def report(name: str | None) -> dict[str, Any]:
    device = torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    cases = [(scheme, functools.partial(_quantize_row, scheme, device)) for scheme in PRESETS]
    cases += [(title, functools.partial(_operator_row, make, device)) for title, make in _graphs()]
    rows = []
    with progress("Testing", len(cases)) as advance:
        for title, case in cases:
            rows.append(_row(title, case))
            advance()
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    versions = {"dtype_bridge": db.__version__, "torch": str(torch.__version__)}
    return {"device": where, **versions, "ok": all(row["ok"] for row in rows), "cases": rows}


def print_report(found: dict[str, Any]) -> None:
    def cells(row: Row) -> list[Any]:
        timed = [None] * 3
        if "seconds" in row:
            speed = row["torch_seconds"] / row["seconds"]
            timed = [f"{row['error']:.1e}", f"{row['seconds'] * 1e6:,.0f}", f"{speed:.2f}x"]  # type: ignore[list-item]
        return [
            row.get("operator"),
            row["case"],
            row.get("route"),
            "ok" if row["ok"] else "MISMATCH",
            *timed,
            row["note"],
        ]

    headings = "operator", "case", "route", "result", "error", "microseconds", "over torch", ""
    print_table(map(cells, found["cases"]), headings)
    passed = sum(row["ok"] for row in found["cases"])
    print(f"{passed} of {len(found['cases'])} cases pass on {found['device']}.")
