"""The host time of handing a tensor to the CuTe DSL, against the DSL's own `from_dlpack`."""

from functools import partial

import torch
from cutlass.cute.runtime import from_dlpack
from timing import duration, print_table, race

import dtype_bridge as db


def row(scheme: str | None) -> list[str]:
    x = torch.randn(256, 512, dtype=torch.bfloat16)
    operand = db.quantize(x, scheme) if scheme else x
    ours, theirs = race(
        partial(db.cute_tensor, operand), partial(from_dlpack, operand.data), rounds=21
    )
    return [scheme or "bf16", duration(ours), duration(theirs), f"{ours / theirs:.2f}x"]


if __name__ == "__main__":
    print_table(
        ["Tensor", "cute_tensor", "from_dlpack", "Ratio"], map(row, (None, "mxfp8", "nvfp4"))
    )
