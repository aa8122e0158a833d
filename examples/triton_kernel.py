"""A Triton kernel that sums the rows of an MX tensor. With no GPU, set TRITON_INTERPRET=1.

Triton has no FP4, FP6 or E8M0 type. So the codes and scales go in as bytes, with a table of values.
"""

import torch
import triton
import triton.language as tl

import dtype_bridge as db


@triton.jit
def row_sums(
    codes: tl.tensor, scales: tl.tensor, values: tl.tensor, factors: tl.tensor, out: tl.tensor,
    width: tl.constexpr, bits: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * width + tl.arange(0, width)
    byte, shift = index * bits // 8, index * bits % 8  # The first value is in the low bits.
    low, high = tl.load(codes + byte), tl.load(codes + byte + 1, shift + bits > 8, 0)
    code = (low.to(tl.int32) | high.to(tl.int32) << 8) >> shift & (1 << bits) - 1
    factor = tl.load(factors + tl.load(scales + index // 32).to(tl.int32))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(values + code) * factor))


device = "cuda" if torch.cuda.is_available() else "cpu"
every_code = torch.arange(256, dtype=torch.uint8, device=device)
for scheme in ("mxfp8", "mxfp6", "mxfp4"):
    q = db.quantize(torch.randn(8, 128, device=device), scheme)
    stored = q.data.view(torch.uint8), q.scale.view(torch.uint8)
    tables = db.decode(every_code, q.element_type), db.decode(every_code, "e8m0")
    sums = torch.empty(8, device=device)
    row_sums[(8,)](*stored, *tables, sums, 128, db.info(q).bits)
    torch.testing.assert_close(sums, q.dequantize().sum(1))
    print(scheme, "is right")
