"""Importing, looking a type up, and casting."""

import statistics
import timeit
from collections.abc import Iterator

import cudnn
import ml_dtypes
import torch
from cudnn import datatypes
from timing import duration, in_new_process, print_table, race

import dtype_bridge as db

Row = tuple[str, str, float, float]


def importing(module: str) -> float:
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return statistics.median(in_new_process(code)[0] for _ in range(7))


def lookup(statement: str) -> float:
    names = {"dtype": torch.bfloat16, "member": cudnn.data_type.BFLOAT16}
    names |= vars(datatypes) | {"ours": db.library_type}
    return min(timeit.repeat(statement, globals=names, number=100_000, repeat=9)) / 100_000


def rows() -> Iterator[Row]:
    yield "`import dtype_bridge`", "`import cudnn`", importing("dtype_bridge"), importing("cudnn")
    yield "torch to cuDNN", "`_library_type`", lookup("ours(dtype)"), lookup("_library_type(dtype)")
    reverse = lookup("ours(member, 'torch')"), lookup("_cudnn_to_torch_data_type(member)")
    yield "cuDNN to torch", "`_cudnn_to_torch_data_type`", *reverse
    x, e4m3 = torch.randn(2048, 2048), torch.float8_e4m3fn
    codes, array = x.to(e4m3), x.numpy()
    yield "float32 to e4m3fn", "`Tensor.to`", *race(lambda: db.cast(x, e4m3), lambda: x.to(e4m3))
    yield "e4m3fn to bf16", "`Tensor.to`", *race(lambda: db.cast(codes, "bf16"), codes.bfloat16)
    fp4 = race(lambda: db.cast(x, "fp4"), lambda: array.astype(ml_dtypes.float4_e2m1fn))
    yield "float32 to FP4", "ml_dtypes' `astype`", *fp4


if __name__ == "__main__":
    print_table(
        ["Work", "Peer", "Ours", "Peer's", "Speed-up"],
        ([*row[:2], *map(duration, row[2:]), f"{row[3] / row[2]:.1f}x"] for row in rows()),
    )
