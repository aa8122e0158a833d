"""Rewrites the generated parts of the docs: `python docs/generate.py`. It needs libcuda."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

import dtype_bridge as db
from dtype_bridge.cli import problems, reports
from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.dtypes.libraries import LIBRARIES
from dtype_bridge.graphs.gpus import USUAL_GPUS
from dtype_bridge.tensors.schemes import PRESETS

DOCS = Path(__file__).parent
MATMULS = [
    *[(name, name) for name in ("bf16", "fp32", "fp8", "fp8_row", "int8_row")],
    ("uint8", "int8_row"),
    ("fp8_group", "fp8_block"),
    *[(name, name) for name in ("mxfp8", "mxfp6", "mxfp4", "nvfp4")],
    ("bf16", "fp8_row"),
    ("bf16", "nvfp4"),
]
FUSED = [*[(name, name) for name in ("fp8_row", "mxfp8", "nvfp4")], ("bf16", "nvfp4")]
CONVS = [("bf16", "bf16"), ("fp8", "fp8_row"), ("int8", "int8_row"), ("uint8", "int8_row")]


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def types() -> str:
    rows = [[name, *[reports.type_name(name, key) or "" for key in LIBRARIES]] for name in FORMATS]
    return table(["Format", *LIBRARIES], rows)


def formats() -> str:
    rows = [
        [f.name, f.bias, f"{f.max:g}", f"{f.smallest_subnormal if f.has_zero else f.min:g}"]
        + ["yes" * has for has in (f.has_nan, f.has_infinity, f.has_negative_zero)]
        for f in FORMATS.values()
        if f.kind == "float" and f.bits <= 8
    ]
    return table(["Format", "Bias", "Largest", "Least above 0", "NaN", "Infinity", "-0"], rows)


def support() -> str:
    found = [("matmul", a, b, problems.matmul([256] * 3, a, b, False)) for a, b in MATMULS]
    sizes, options = ("8x64x28x28", "64x64x3x3"), {"transposed": False, "groups": 1}
    found += [("conv", a, b, problems.conv(*sizes, a, b, False, {}, **options)) for a, b in CONVS]
    for a, b in FUSED:
        found.append(("gated_linear", a, b, problems.gated_linear([256] * 3, a, b)))
    for a, b in FUSED:
        found.append(
            ("grouped_linear", a, b, problems.grouped_linear([8] + [256] * 3, a, b, False))
        )
    for a in ("mxfp8", "nvfp4"):
        graph = problems.linear([256] * 3, a, a, False, True, out_scheme=a)
        found.append((f"linear, residual, {a} out", a, a, graph))
    for a in ("bf16", "fp8", "mxfp8"):
        found.append(("attention", a, a, problems.attention([1, 8, 256, 128], a, 2, None, True)))

    def cell(support: db.Support) -> str:
        return (
            f"**{support.route}**"
            if support.status == "native"
            else support.route or support.status
        )

    rows = [[*row, *[cell(graph.check(gpu)) for gpu in USUAL_GPUS]] for *row, graph in found]
    return table(["Operator", "Input", "Weight", *USUAL_GPUS], rows)


def accuracies() -> list[tuple[str, float, float]]:
    """Returns each scheme's name, bits per value and SQNR on Gaussian data."""
    x = torch.randn(1024, 4096, generator=torch.Generator().manual_seed(0))
    tried = {name: db.quantize(x, name) for name in PRESETS}
    tried |= {f"{s}, search": db.quantize(x, s, scale_rule="search") for s in ("mxfp4", "nvfp4")}
    ratios = {
        name: x.double().norm() / (x - q.dequantize()).double().norm() for name, q in tried.items()
    }
    return [(n, 8 * q.nbytes / x.numel(), 20 * ratios[n].log10().item()) for n, q in tried.items()]


def accuracy() -> str:
    rows = [[name, f"{bits:.2f}", f"{sqnr:.1f} dB"] for name, bits, sqnr in accuracies()]
    return table(["Scheme", "Bits for each value", "SQNR"], rows)


PARTS: dict[str, Callable[[], str]] = {
    "types": types,
    "formats": formats,
    "graphs": support,
    "schemes": accuracy,
}


def regenerated(page: str) -> str:
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    return re.sub(
        r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", f"\n{PARTS[page]()}\n\n", text
    )


if __name__ == "__main__":
    for page in PARTS:
        (DOCS / f"{page}.md").write_text(regenerated(page), encoding="utf-8")
