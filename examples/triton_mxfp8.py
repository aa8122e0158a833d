"""A Triton kernel that sums the rows of an MXFP8 tensor. With no GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl

import dtype_bridge as db


@triton.jit
def row_sums(codes: tl.tensor, scales: tl.tensor, out: tl.tensor, width: tl.constexpr) -> None:
    index = tl.program_id(0) * width + tl.arange(0, width)
    exponents = tl.load(scales + index // 32).to(tl.int32)
    # An E8M0 byte is a float32's exponent field, but for byte 0, which is a subnormal.
    factors = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(codes + index).to(tl.float32) * factors))


device = "cuda" if torch.cuda.is_available() else "cpu"
q = db.quantize(torch.randn(8, 128, device=device), "mxfp8")
sums = torch.empty(8, device=device)
row_sums[(8,)](q.data, q.scale.view(torch.uint8), sums, 128)
torch.testing.assert_close(sums, q.dequantize().sum(1))
print("read", db.library_type(q, "triton"))
