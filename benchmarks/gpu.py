"""On a GPU: each operator against torch's own, and the Triton kernels against a copy.

It needs no benchmark extras. Whole calls are timed back to back, so small ones measure mostly
Python's overhead.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from timing import Work, duration, print_table, race
from torch.nn import functional

import dtype_bridge as db

MATMULS = [(8192, 8192, 8192), (1, 8192, 8192), (16, 28672, 8192)]
CONVS = [(64, 56, 3), (128, 28, 3), (256, 14, 3), (512, 7, 3), (256, 56, 1)]  # C, H = W, kernel
Rows = Iterator[list[str]]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def row(title: str, ours: Work, theirs: Work) -> list[str]:
    mine, other = race(ours, theirs, wait=torch.cuda.synchronize)
    return [title, duration(mine), f"{other / mine:.2f}x"]


def native_schemes() -> list[str]:
    card = torch.cuda.get_device_capability()
    return ["fp8_row"] * (card >= (8, 9)) + ["mxfp8", "nvfp4"] * (card >= (10, 0))


def matmuls(m: int, n: int, k: int) -> Rows:
    """Yields the rows for one size. Quantized matmuls are compared with `scaled_mm`."""
    x, w, bias, size = random(m, k), random(n, k), random(n), f"{m} x {n} x {k}"
    for route in (None, "cudnn"):
        linear = partial(db.linear, route=route)
        yield row(f"bf16 {size}, {route=}", partial(linear, x, w), partial(torch.matmul, x, w.T))
        fused = partial(linear, x, w, bias, "relu")
        yield row("with bias and relu", fused, lambda: functional.linear(x, w, bias).relu_())
        for scheme in native_schemes():
            a, b = (db.quantize(t, scheme, swizzle=scheme != "fp8_row") for t in (x, w))
            scaled = partial(functional.scaled_mm, **db.scaled_mm_args(a, b.mT))
            yield row(f"{scheme} {size}, {route=}", partial(linear, a, b), scaled)
            fused = partial(linear, a, b, activation="silu")
            yield row("with silu", fused, lambda scaled=scaled: functional.silu(scaled()))


def weight_only(scheme: str, m: int) -> list[str]:
    """Times the Triton matmul of bf16 inputs and a quantized weight against torch's bf16."""
    x, w = random(m, 8192), random(28672, 8192)
    ours = partial(db.linear, x, db.quantize(w, scheme), route="triton")
    return row(f"bf16 x {scheme}, M = {m}", ours, partial(functional.linear, x, w))


def layers(scheme: str | None) -> Rows:
    """Times the gated, residual and grouped layers against torch's operators in bf16."""
    narrow = partial(db.quantize, scheme=scheme) if scheme else lambda x, **_: x
    title = scheme or "bf16"
    x, gate, up, skip = random(4096, 4096), *random(2, 14336, 4096), random(4096, 14336)
    ours = partial(db.gated_linear, *map(narrow, (x, gate, up)))
    yield row(f"gated_linear {title}", ours, lambda: functional.silu(x @ gate.T) * (x @ up.T))
    ours = partial(db.linear, narrow(x), narrow(up), residual=skip, out_scheme=scheme)
    yield row(f"linear, residual, {title} out", ours, partial(torch.addmm, skip, x, up.T))
    experts = random(32, 1536, 4096)
    offsets = torch.arange(1, 33, dtype=torch.int32, device="cuda") * 128
    ours = partial(db.grouped_linear, narrow(x), narrow(experts, batch_dims=1), offsets)
    theirs = partial(functional.grouped_mm, x, experts.mT, offs=offsets)
    yield row(f"grouped_linear {title}", ours, theirs)


def attentions(scheme: str | None) -> Rows:
    for queries, causal in ((4096, True), (1, False)):
        wide = random(4, 32, queries, 128), *random(2, 4, 8, 4096, 128)
        axes = -1, -1, -2 if scheme == "mxfp8" else -1
        given = map(db.quantize, wide, [scheme] * 3, axes) if scheme else wide
        attend = functional.scaled_dot_product_attention
        theirs = partial(attend, *wide, is_causal=causal, enable_gqa=True)
        title = f"attention {scheme or 'bf16'}, {queries} queries"
        yield row(title, partial(db.attention, *given, causal), theirs)


def convs(channels: int, size: int, kernel: int) -> Rows:
    x = random(64, size, size, channels).permute(0, 3, 1, 2)
    w, bias = random(channels, kernel, kernel, channels).permute(0, 3, 1, 2), random(channels)
    ours, theirs = (partial(f, x, w, padding=kernel // 2) for f in (db.conv, functional.conv2d))
    yield row(f"conv {channels} x {size} x {size}, kernel {kernel}", ours, theirs)
    fused = partial(ours, bias, activation="relu")
    yield row("with bias and relu", fused, lambda: theirs(bias).relu_())


def kernels(scheme: str) -> Rows:
    x = random(8192, 8192)
    q, (source, target) = db.quantize(x, scheme), random(2, x.numel())
    half = (x.nbytes + q.nbytes) // 4
    copy = partial(target[:half].copy_, source[:half])
    yield row(f"quantize {scheme}", partial(db.quantize, x, scheme), copy)
    yield row(f"dequantize {scheme}", q.dequantize, copy)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    torch.backends.cudnn.benchmark = True
    warnings.simplefilter("ignore", db.EmulationWarning)
    print(torch.cuda.get_device_name())
    graphs = [matmuls(*sizes) for sizes in MATMULS] + [convs(*sizes) for sizes in CONVS]
    graphs += [layers(scheme) for scheme in (None, *native_schemes())]
    graphs += [attentions(scheme) for scheme in (None, "fp8", "mxfp8")]
    print_table(["Operator", "Ours", "Speed over torch's"], (r for rows in graphs for r in rows))
    schemes = "nvfp4", "mxfp4", "int4_group", "fp8_row"
    print_table(
        ["Triton product", "Ours", "Speed over torch's bf16"],
        (weight_only(scheme, m) for scheme in schemes for m in (1, 16, 2048)),
    )
    print_table(
        ["Kernel", "Ours", "Share of copy bandwidth"],
        (r for scheme in ("fp8_row", "mxfp8", "mxfp4", "nvfp4") for r in kernels(scheme)),
    )
