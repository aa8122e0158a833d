"""Counts the instructions that the Triton kernels compile to, for each value. It needs no GPU.

A count is a kernel's instructions divided by the values that one thread handles. The kernels have
no loops. The division's subroutine for extreme values is left out, since ordinary values never
enter it.
"""

from types import SimpleNamespace
from typing import Any

import torch
from disassembly import instructions_in, listing_of
from timing import print_table

import dtype_bridge as db
from dtype_bridge.tensors.kernels import backends, gpu
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.kernels.triton_codec import conversion_for
from dtype_bridge.tensors.schemes import PRESETS

GPUS = {"a100": 800, "h100": 900, "b200": 1000}


def instructions(kernel: Any) -> list[str]:
    listing = listing_of(kernel)
    assert "STL" not in instructions_in(listing), "registers spill"
    return instructions_in(listing.partition("\n$__internal")[0])


def count(capability: int, scheme: str, columns: int = 4096, **options: Any) -> str:
    """Returns the count of each pass. A star marks the GPU's own conversion instruction."""
    counts = []

    def quantize(buffers: Buffers, job: Job) -> None:
        convert = conversion_for(job.element, job.bits, capability)
        for launch in gpu.launches("quantize", buffers, job, convert) or ():
            threads = launch.grid[0] * launch.options["num_warps"] * 32
            total = len(instructions(launch.compile_for(capability))) * threads
            counts.append(f"{total / buffers.values.numel():.1f}")
        counts[-1] += "*" * bool(convert)

    with backends.using(SimpleNamespace(quantize=quantize)):
        db.quantize(torch.empty(1024, columns, dtype=torch.bfloat16), scheme, **options)
    return " + ".join(counts)


if __name__ == "__main__":
    cases = {name: (name, {}) for name in PRESETS}
    cases |= {f"{name}, swizzled": (name, {"swizzle": True}) for name in ("mxfp8", "nvfp4")}
    cases["fp8, given scale"] = "fp8", {"scale": 1.0}
    cases["fp8_row, rows of 32768"] = "fp8_row", {"columns": 32768}
    rows = (
        [title, *[count(capability, scheme, **options) for capability in GPUS.values()]]
        for title, (scheme, options) in cases.items()
    )
    print_table(["Scheme", *GPUS], rows)
