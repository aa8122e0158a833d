"""Counts what the Triton product compiles to, and what calls launch and stage. It needs no GPU.

These are estimates of speed, and no timings. benchmarks/gpu.py has those.
"""

import math
from collections.abc import Callable
from unittest import mock

import torch
from disassembly import listing_of, main_loop
from timing import print_table

import dtype_bridge as db
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.tensors.kernels.triton_launch import Launch

GPUS = gpus.USUAL_GPUS


def meta(scheme: str | None, *shape: int, **options: int) -> torch.Tensor | db.QuantizedTensor:
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    return x if scheme is None else db.quantize(x, scheme, **options)


def launch_of(graph: db.Graph, gpu: str) -> Launch:
    launches = []
    with mock.patch.object(Launch, "compile_for", lambda launch, _: launches.append(launch)):
        selection.forecast(graph._problem, gpus.target_for(gpu, ("cuda", "matmul")), "triton")
    return launches[0]


def per_weight(input_scheme: str | None, scheme: str, rows: int, gpu: str) -> str:
    """Returns the loop's instructions, times the threads, over the weights of one turn."""
    launch = launch_of(
        db.graph(db.linear, meta(input_scheme, rows, 4096), meta(scheme, 14336, 4096)), gpu
    )
    listing = listing_of(launch.compile_for(gpus.find_gpu(gpu).capability))
    loop, config = main_loop(listing), launch.arguments[-1]
    count = len(loop) * 32 * launch.options["num_warps"] / (config.tile_columns * config.tile_depth)
    instruction = next(name for name in loop if "MMA" in name)
    return f"{count:.1f} {instruction}{', spills' if 'STL' in listing else ''}"


def warps(columns: int, depth: int, gpu: str) -> str:
    launch = launch_of(
        db.graph(db.linear, meta(None, 1, depth), meta("nvfp4", columns, depth)), gpu
    )
    total = math.prod(launch.grid) * launch.options["num_warps"]
    return f"{total / gpus.find_gpu(gpu).processors:.1f}"


def cost(make_graph: Callable[[], db.Graph], gpu: str) -> str:
    support = make_graph().check(gpu)
    return f"{support.launches}, {support.staged_bytes / 1e6:.1f} MB"


def decoding(query_scheme: str | None, scheme: str) -> db.Graph:
    cache, lengths = meta(scheme, 8, 8, 8000, 128), torch.empty(8, dtype=torch.int32, device="meta")
    return db.graph(db.attention, meta(query_scheme, 8, 32, 1, 128), cache, cache, lengths=lengths)


def experts(input_scheme: str | None) -> db.Graph:
    stack = meta("nvfp4", 256, 7168, 2048, batch_dims=1)
    offsets = torch.empty(256, dtype=torch.int32, device="meta")
    return db.graph(db.grouped_linear, meta(input_scheme, 256, 2048), stack, offsets)


PRODUCTS = [
    *[(None, scheme, 1) for scheme in ("nvfp4", "mxfp4", "int4_group", "fp8_row")],
    ("fp8_group", "fp8_block", 64),
]
X, W = meta(None, 1, 4096), meta("nvfp4", 14336, 4096)
CALLS = {
    "gated_linear, one row": lambda: db.graph(db.gated_linear, X, W, W),
    "linear with a residual, one row": lambda: db.graph(
        db.linear, X, W, residual=meta(None, 1, 14336)
    ),
    "FP8 query, FP8 cache of 131 MB": lambda: decoding("fp8", "fp8"),
    "bf16 query, the same cache": lambda: decoding(None, "fp8"),
    "256 nvfp4 experts, 256 nvfp4 rows": lambda: experts("nvfp4"),
}

if __name__ == "__main__":
    print_table(
        ["Instructions for each weight", *GPUS],
        (
            [f"{x or 'bf16'} x {w}, M = {rows}", *[per_weight(x, w, rows, gpu) for gpu in GPUS]]
            for x, w, rows in PRODUCTS
        ),
    )
    print_table(
        ["Warps for each multiprocessor", *GPUS],
        (
            [f"N = {n}, K = {k}", *[warps(n, k, gpu) for gpu in GPUS]]
            for n, k in [(1024, 4096), (4096, 4096), (4096, 14336)]
        ),
    )
    print_table(
        ["Launches and bytes staged", *GPUS],
        ([title, *[cost(make, gpu) for gpu in GPUS]] for title, make in CALLS.items()),
    )
