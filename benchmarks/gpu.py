"""On a card: the graphs against torch's operators, and the Triton kernels against a copy."""

from collections.abc import Iterator
from functools import partial

import torch
from timing import Work, duration, print_table, race
from torch.nn import functional

import dtype_bridge as db

MATMULS = [(8192, 8192, 8192), (1, 8192, 8192), (16, 28672, 8192)]
CONVS = [(64, 56, 3), (128, 28, 3), (256, 14, 3), (512, 7, 3), (256, 56, 1)]  # C, H = W, kernel


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def row(title: str, ours: Work, *others: Work) -> list[str]:
    mine, *theirs = race(ours, *others, wait=torch.cuda.synchronize)
    return [title, duration(mine), *[f"{other / mine:.2f}x" for other in theirs]]


def matmuls(m: int, n: int, k: int) -> Iterator[list[str]]:
    x, w, bias, size = random(m, k), random(n, k), random(n), f"{m} x {n} x {k}"
    a, b = db.quantize(x, "fp8"), db.quantize(w, "fp8").mT
    scaled = partial(torch._scaled_mm, a.data, b.data, a.scale, b.scale, out_dtype=x.dtype)
    yield row(f"bf16 {size}", partial(db.linear, x, w), partial(torch.matmul, x, w.T))
    fused = partial(db.linear, x, w, bias, "relu")
    yield row("with bias and relu", fused, lambda: functional.linear(x, w, bias).relu_())
    if torch.cuda.get_device_capability() >= (8, 9):
        yield row(f"fp8 {size}", partial(db.matmul, a, b), scaled)
        fused = partial(db.matmul, a, b, bias, "relu")
        yield row("with bias and relu", fused, lambda: scaled(bias=bias).relu_())


def convs(channels: int, size: int, kernel: int) -> Iterator[list[str]]:
    x = random(64, size, size, channels).permute(0, 3, 1, 2)
    w, bias = random(channels, kernel, kernel, channels).permute(0, 3, 1, 2), random(channels)
    ours, theirs = (partial(f, x, w, padding=kernel // 2) for f in (db.conv, functional.conv2d))
    yield row(f"conv {channels} x {size} x {size}, kernel {kernel}", ours, theirs)
    fused = partial(ours, bias, activation="relu")
    yield row("with bias and relu", fused, lambda: theirs(bias).relu_())


def kernels(scheme: str) -> Iterator[list[str]]:
    import peers

    x, theirs = random(8192, 8192), peers.QUANTIZERS[scheme]
    q, (source, target) = db.quantize(x, scheme), random(2, x.numel())
    half = (x.nbytes + q.nbytes) // 4
    copy = partial(target[:half].copy_, source[:half])
    compiled = (
        partial(torch.compile(theirs), x),
        partial(torch.compile(peers.dequantize), theirs(x)),
    )
    yield row(f"quantize {scheme}", partial(db.quantize, x, scheme), compiled[0], copy)
    yield row(f"dequantize {scheme}", q.dequantize, compiled[1], copy)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name())
    graphs = [*[matmuls(*sizes) for sizes in MATMULS], *[convs(*sizes) for sizes in CONVS]]
    print_table(["Graph", "Ours", "Speed over torch's"], (r for rows in graphs for r in rows))
    print_table(
        ["Kernel", "Ours", "Speed over compiled torchao's", "Share of copy bandwidth"],
        (r for scheme in ("fp8_row", "mxfp8", "mxfp4", "nvfp4") for r in kernels(scheme)),
    )
