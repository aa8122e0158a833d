"""The CPU matmul with a quantized 14336 x 4096 weight, and the time to quantize that weight."""

from collections.abc import Iterator
from functools import partial

import torch
from timing import Work, duration, in_new_process, print_table, race
from torch import Tensor
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS

N, K = 14336, 4096
PEAK = """
import torch, dtype_bridge as db
status = lambda key: next(int(l.split()[1]) << 10 for l in open("/proc/self/status") if key in l)
x, w = torch.randn({rows}, 4096), db.quantize(torch.randn(14336, 4096), "nvfp4")
db.linear(x, w[:64])
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
y = db.linear(x, w)
print(max(0, status("VmHWM") - before - y.nbytes))
"""


def torchs_own(x: Tensor) -> dict[int, Work]:
    """Returns torch's private weight-only kernels, by bits. The codes do not affect their speed."""
    codes, aten = torch.randint(0, 16, (N, K), dtype=torch.int32), torch.ops.aten
    packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    groups, rows = torch.rand(K // 128, N, 2).to(x), torch.rand(N).to(x)
    return {
        4: partial(aten._weight_int4pack_mm_for_cpu, x, packed, 128, groups),
        8: partial(aten._weight_int8pack_mm, x, codes.to(torch.int8), rows),
    }


def products(w: Tensor) -> Iterator[list[str]]:
    one, wide = torch.randn(1, K).to(w), w.float()
    private = torchs_own(one)
    weights = [db.quantize(w, scheme) for scheme in PRESETS]
    # One race for all the rows of the table, so that they share each peer's time.
    peers = partial(functional.linear, one, w), private[4], private[8]
    bf16, int4, int8, *seconds = race(*peers, *[partial(db.linear, one, q) for q in weights])
    for scheme, q, ours in zip(PRESETS, weights, seconds, strict=True):
        same_bits = int4 if db.info(q).bits == 4 else int8
        ratios = [bf16 / ours, same_bits / ours]
        for x in (torch.randn(4, K), torch.randn(256, K)):
            works = partial(db.linear, x, q), partial(functional.linear, x, wide)
            mine, other = race(*works, rounds=5, warm=1)
            ratios.append(other / mine)
        yield [scheme, duration(ours), *[f"{ratio:.2f}x" for ratio in ratios]]


def quantizing(w: Tensor) -> Iterator[list[str]]:
    room, row = torch.empty_like(w), w[:1].clone()
    whole_weights = [partial(db.quantize, w, scheme) for scheme in PRESETS]
    copying, *seconds = race(partial(room.copy_, w), *whole_weights)
    for scheme, whole in zip(PRESETS, seconds, strict=True):
        works = partial(db.quantize, row, scheme), partial(row.to, torch.float8_e4m3fn)
        one, casting = race(*works, rounds=15)
        cells = duration(whole), f"{copying / whole:.2f}x", duration(one), f"{one / casting:.1f}x"
        yield [scheme, *cells]


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    weight = torch.randn(N, K).bfloat16()
    headings = ["Weight", "M = 1", "Over bf16", "Over torch's int4 or int8"]
    print_table([*headings, "M = 4, over float32", "M = 256, over float32"], products(weight))
    print_table(
        ["Rows", "Memory besides the output"],
        ([m, f"{in_new_process(PEAK.format(rows=m))[0] / 1e6:.1f} MB"] for m in (1, 256)),
    )
    headings = ["Scheme", "The weight", "Speed over `copy_`", "One row", "Time over torch's cast"]
    print_table(headings, quantizing(weight))
