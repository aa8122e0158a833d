"""One CuTe DSL kernel, specialised from torch dtypes and compiled for a card that is not here."""

import torch
from cutlass import cute

import dtype_bridge as db


@cute.kernel
def convert_row(source: cute.Tensor, target: cute.Tensor) -> None:
    row, _, _ = cute.arch.thread_idx()
    wide = source[row, None].load().to(db.library_type(torch.float32, "cutlass"))
    target[row, None].store(wide.to(target.element_type))


@cute.jit
def convert(source: cute.Tensor, target: cute.Tensor) -> None:
    convert_row(source, target).launch(grid=(1, 1, 1), block=(source.shape[0], 1, 1))


for dtype in (torch.float8_e4m3fn, torch.float4_e2m1fn_x2):
    source = db.cute_tensor(torch.empty(32, 16, dtype=dtype, device="meta"))
    target = db.cute_tensor(torch.empty(source.shape, dtype=torch.bfloat16, device="meta"))
    cute.compile(convert, source, target, options="--gpu-arch sm_100a")
    print("compiled for", source.element_type, source.shape)
