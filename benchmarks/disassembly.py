"""The machine code of a compiled Triton kernel, for counting instructions with no GPU."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton

NVDISASM = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"


def listing_of(kernel: Any) -> str:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output(
            [NVDISASM, "-c", file.name], text=True, stderr=subprocess.DEVNULL
        )


def instructions_in(listing: str) -> list[str]:
    names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\w+)", listing)
    return [name for name in names if name != "NOP"]


def main_loop(listing: str) -> list[str]:
    """Returns the longest backward branch around a tensor-core instruction."""
    loops = []
    for branch in re.finditer(r"BRA.*?(\.L_x_\d+)", listing):
        start = listing.find(f"\n{branch[1]}:")
        if 0 <= start < branch.start():
            loops.append(instructions_in(listing[start : branch.end()]))
    return max((loop for loop in loops if "MMA" in "".join(loop) and "EXIT" not in loop), key=len)
