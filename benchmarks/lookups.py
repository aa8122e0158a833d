"""Importing, looking a type up, casting, and the Python work of a cached graph call."""

import statistics
import timeit
from collections.abc import Iterator

import cudnn
import ml_dtypes
import torch
from cudnn import datatypes
from timing import duration, in_new_process, print_table, race

import dtype_bridge as db
from dtype_bridge.graphs import arguments, dispatch, lowering
from dtype_bridge.graphs import selection as runner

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


def cached_call(scheme: str | None) -> list[str]:
    """The steps of db.linear up to cuDNN's `execute`, on CPU tensors, beside a hand-written one."""
    x, w = torch.randn(2, 256, 256, dtype=torch.bfloat16)
    a, b = [db.quantize(t, scheme) if scheme else t for t in (x, w)]
    options = arguments.options_of("linear", None, None, False, False)
    found = runner.runner_for(options, arguments.operands_of(a, b, None, None))
    description = lowering.descriptions(*found.problem, 900)[0]

    def ours() -> object:
        options = arguments.options_of("linear", None, None, False, False)
        operands = arguments.operands_of(a, b, None, None)
        dispatch.is_watched(operands)
        runner.runner_for(options, operands)
        buffers = description.bind(operands, operands.a.device)
        return dict(enumerate(buffers, 1)), torch.empty(1, dtype=torch.uint8, device=x.device)

    plans: dict[object, object] = {}
    tensors = [a.data, b.data, a.scale, b.scale] if scheme else [a, b]

    def by_hand() -> object:
        left, right = tensors[:2]
        plans.get((left.shape, left.stride(), left.dtype, right.shape, right.stride(), right.dtype))
        y = torch.empty(left.shape[0], right.shape[0], dtype=x.dtype, device=x.device)
        return dict(enumerate([*tensors, y], 1)), torch.empty(1, dtype=torch.uint8, device=x.device)

    times = race(ours, by_hand)
    return [scheme or "bf16", *map(duration, times), f"{times[0] / times[1]:.1f}x"]


if __name__ == "__main__":
    print_table(
        ["Work", "Peer", "Ours", "Peer's", "Speed-up"],
        ([*row[:2], *map(duration, row[2:]), f"{row[3] / row[2]:.1f}x"] for row in rows()),
    )
    print_table(["Operands", "Ours", "By hand", "Ratio"], map(cached_call, [None, "fp8"]))
