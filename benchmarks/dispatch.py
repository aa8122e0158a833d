"""The Python work of a cached call, and what the disk cache saves a second process."""

import tempfile
from unittest import mock

import torch
from timing import duration, in_new_process, print_table, race

import dtype_bridge as db
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.routes.cudnn import launch
from dtype_bridge.graphs.runtime import selection

CHECKS = """
import os, time, torch, dtype_bridge as db
os.environ["DTYPE_BRIDGE_CACHE"] = "{folder}"
x, w = (db.quantize(torch.empty(n, 4096, device="meta"), "{scheme}") for n in (1, 4096))
graph = db.graph(db.linear, x, w, activation="silu")
db.graph(db.linear, x, w[:64], activation="relu").check("{gpu}")  # Loads the libraries.
start = time.perf_counter()
print(graph.precompile("{gpu}", max_rows=4096), time.perf_counter() - start)
"""


def cached_call(scheme: str | None, gpu: str) -> list[str]:
    """Times db.linear up to cuDNN's `execute`, on CPU tensors, beside a hand-written call."""
    x, w = torch.randn(2, 256, 256, dtype=torch.bfloat16)
    a, b = [db.quantize(t, scheme) if scheme else t for t in (x, w)]
    plans: dict[object, object] = {}
    tensors = [a.data, b.data, a.scale, b.scale] if scheme else [a, b]

    def by_hand() -> object:
        left, right = tensors[:2]
        plans.get((left.shape, left.stride(), left.dtype, right.shape, right.stride(), right.dtype))
        y = torch.empty(left.shape[0], right.shape[0], dtype=x.dtype, device=x.device)
        return dict(enumerate([*tensors, y], 1)), torch.empty(1, dtype=torch.uint8, device=x.device)

    def choice(search: selection.Search) -> object:
        target = gpus.target_for(gpu, ("cuda", "matmul"))
        return selection.forecast(search.problem, target, "cudnn")[0]

    with (
        mock.patch.object(selection.Search, "choice", choice),
        mock.patch.object(launch, "execute", lambda *_: None),
    ):
        times = race(lambda: db.linear(a, b, route=gpu), by_hand, rounds=21)
    return [f"{scheme or 'bf16'} on {gpu}", *map(duration, times), f"{times[0] / times[1]:.1f}x"]


def second_process(scheme: str, gpu: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        code = CHECKS.format(folder=folder, scheme=scheme, gpu=gpu)
        (kernels, first), (_, second) = in_new_process(code), in_new_process(code)
    return [
        f"{scheme} on {gpu}",
        f"{kernels:.0f}",
        duration(first),
        duration(second),
        f"{first / second:.0f}x",
    ]


if __name__ == "__main__":
    calls = [(None, "h100"), ("fp8", "h100"), ("fp8_row", "b200")]
    print_table(["Cached call", "Ours", "By hand", "Ratio"], (cached_call(*c) for c in calls))
    print_table(
        ["M from 1 to 4096", "Kernels", "First process", "Second", "Speed-up"],
        (second_process(*case) for case in [("fp8_row", "h100"), ("nvfp4", "b200")]),
    )
