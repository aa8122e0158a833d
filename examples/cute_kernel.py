"""A CuTe DSL kernel that multiplies two MXFP8 matrices, with one thread for each output.

It is slow, and shows only how codes and swizzled scales are addressed. Without a GPU it is compiled
for one, and the same arithmetic runs on the CPU.
"""

import cutlass
import torch
from cutlass import cute
from cutlass.utils.blockscaled_layout import tile_atom_to_shape_SF

import dtype_bridge as db
from dtype_bridge import testing


@cute.jit
def value_at(codes: cute.Tensor, scales: cute.Tensor, row: int, k: int) -> cutlass.Float32:
    """Decodes E4M3 and E8M0 with integer operations, which the CPU has too."""
    code = cute.recast_tensor(codes, cutlass.Uint8)[row, k, 0].to(cutlass.Int32) & 255
    # As the vendors' kernels do, take the scales' address, and their layout from the operand.
    address = cute.recast_ptr(scales.iterator, dtype=cutlass.Uint8)
    tiles = cute.make_tensor(address, tile_atom_to_shape_SF(codes.shape, 32))
    scale = tiles[row, k, 0].to(cutlass.Int32) & 255
    exponent, mantissa = code >> 3 & 15, code & 7
    significand = (mantissa + 8 * cutlass.min(exponent, 1)) * (1 - 2 * (code >> 7))
    power = (cutlass.max(exponent, 1) - 10 + scale) << 23
    return significand.to(cutlass.Float32) * power.bitcast(cutlass.Float32)


@cute.jit
def write_output(
    a: cute.Tensor,
    b: cute.Tensor,
    sfa: cute.Tensor,
    sfb: cute.Tensor,
    c: cute.Tensor,
    m: int,
    n: int,
) -> None:
    total = cutlass.Float32(0)
    for k in cutlass.range(a.shape[1]):
        total += value_at(a, sfa, m, k) * value_at(b, sfb, n, k)
    c[m, n, 0] = total


@cute.kernel
def kernel(
    a: cute.Tensor, b: cute.Tensor, sfa: cute.Tensor, sfb: cute.Tensor, c: cute.Tensor
) -> None:
    write_output(a, b, sfa, sfb, c, cute.arch.block_idx()[0], cute.arch.thread_idx()[0])


@cute.jit
def on_gpu(
    a: cute.Tensor, b: cute.Tensor, sfa: cute.Tensor, sfb: cute.Tensor, c: cute.Tensor
) -> None:
    kernel(a, b, sfa, sfb, c).launch(grid=(c.shape[0], 1, 1), block=(c.shape[1], 1, 1))


@cute.jit
def on_cpu(
    a: cute.Tensor, b: cute.Tensor, sfa: cute.Tensor, sfb: cute.Tensor, c: cute.Tensor
) -> None:
    for m in cutlass.range(c.shape[0]):
        for n in cutlass.range(c.shape[1]):
            write_output(a, b, sfa, sfb, c, m, n)


device = "cuda" if torch.cuda.is_available() else "cpu"
multiply = on_gpu if device == "cuda" else on_cpu
a, b = testing.operands("mxfp8", 256, 128, 256, device=device)
c = torch.empty(256, 128, device=device)

ahead = db.cute_gemm_args(a.to("meta"), b.to("meta"), c.to("meta"), dynamic="m")
cute.compile(on_gpu, ahead.a, ahead.b, ahead.sfa, ahead.sfb, ahead.c, options="--gpu-arch sm_100a")
print("compiled for any M")

args = db.cute_gemm_args(a, b, c)
multiply(args.a, args.b, args.sfa, args.sfb, args.c)
testing.assert_product(c, a, b)
print("the product is right")

# The usual mistake: scales that were never swizzled. It compiles, and it runs.
multiply(args.a, args.b, db.cute_tensor(a.scale), args.sfb, args.c)
try:
    testing.assert_product(c, a, b)
except testing.Mismatch as mismatch:
    print(mismatch)
