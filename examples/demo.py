"""Quantizes tensors to FP8, builds cuDNN graphs on them, and checks how each GPU would run them."""

import torch
from torch.nn import functional

import dtype_bridge as db


def report(graph: db.Graph, result: torch.Tensor, exact: torch.Tensor) -> None:
    error = (result.float().cpu() - exact).norm() / exact.norm()
    print(f"\n{graph!r}\n  error against float32: {error:.1%}, run on {result.device}")
    try:
        for gpu in ("a100", "l40s", "h100", "b200", "rtx5090"):
            support = graph.check(gpu)
            print(f"  {gpu:8} {support.status:9} {support.reason}")
    except db.MissingLibraryError as missing:
        print(f"  No checks: {missing}")


def fp8(x: torch.Tensor) -> db.QuantizedTensor:
    return db.quantize(x.to("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16), "fp8")


torch.manual_seed(0)
try:
    print("torch.float8_e4m3fn is cuDNN's", db.library_type(torch.float8_e4m3fn))
except db.MissingLibraryError as missing:
    print(missing)

x, w = torch.randn(128, 512), torch.randn(256, 512)
a, b = fp8(x), fp8(w).mT
linear = db.matmul_graph(a, b, activation="relu")
report(linear, linear(a, b), functional.linear(x, w).relu())

x, w = torch.randn(2, 64, 16, 16), torch.randn(64, 64, 3, 3)
a, b = fp8(x), fp8(w)
conv = db.conv_graph(a, b, padding=1)
report(conv, conv(a, b), functional.conv2d(x, w, padding=1))
