"""The host's time for a call on the Triton route, against a plain Triton launch. It needs no GPU.

Triton gets a driver for an h100 whose launch does nothing, so all that is timed is Python.
"""

import timeit
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from timing import Work, duration, print_table
from triton.backends.compiler import GPUTarget

import dtype_bridge as db
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.runtime import probe

IDLE_DRIVER = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    launcher_cls=lambda *_: lambda *_: None,
    utils=SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 232448},
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda module: None,
    ),
)


@triton.jit
def store_zero(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
) -> None:
    tl.store(y, 0.0)


def on_an_h100(device: torch.device, tf32_switch: tuple[str, str]) -> gpus.Target:
    return gpus.target_for("h100", tf32_switch)._replace(device=device)


def row(title: str, ours: Work, plain: Work) -> list[str]:
    ours(), plain()
    laps = [[timeit.timeit(work, number=10) / 10 for work in (ours, plain)] for _ in range(500)]
    our_time, plain_time = map(min, zip(*laps, strict=True))
    return [title, duration(our_time), duration(plain_time), f"{our_time / plain_time:.1f}x"]


def main() -> None:
    x = torch.ones(1, 4096, dtype=torch.bfloat16)
    w = db.quantize(torch.ones(4096, 4096, dtype=torch.bfloat16), "nvfp4")
    parts = w.data.view(torch.uint8), w.scale.view(torch.uint8), w.global_scale

    def plain() -> None:
        store_zero[(1,)](x, *parts, torch.empty(4096), 1, 4096, num_warps=2, num_stages=3)

    calls = {
        "linear": lambda: db.linear(x, w, route="triton"),
        "linear with a residual": lambda: db.linear(x, w, residual=x, route="triton"),
        "gated_linear": lambda: db.gated_linear(x, w, w, route="triton"),
    }
    print_table(
        ["Call at one row", "Ours", "A plain launch", "Ratio"],
        (row(title, call, plain) for title, call in calls.items()),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", db.EmulationWarning)
    triton.runtime.driver.set_active(IDLE_DRIVER)
    with (
        mock.patch.object(gpus, "target_for_device", on_an_h100),
        mock.patch.object(probe, "fault_on_seeded_operands", return_value=None),
    ):
        main()
