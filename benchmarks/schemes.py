"""quantize and dequantize on the CPU, against torchao and against moving the same bytes."""

import functools
import sys
from collections.abc import Iterator

import peers
import torch
from timing import Work, duration, in_new_process, print_table, race

import dtype_bridge as db

SCHEMES = [*peers.QUANTIZERS, "uint8", "int4_group", "mxfp6"]
PEAK = """
import torch, dtype_bridge as db
peak = lambda: next(int(l.split()[1]) << 10 for l in open("/proc/self/status") if "VmHWM" in l)
x = torch.empty(16384, 8192, dtype=torch.bfloat16).normal_()
db.quantize(x[:1024], "{0}")
before = peak()
print(db.quantize(x, "{0}").nbytes, peak() - before)
"""


def mover(nbytes: int) -> Work:
    """Returns a copy that reads half of `nbytes` and writes the other half, allocating nothing."""
    source, target = torch.ones(2, nbytes // 16, dtype=torch.int64)
    return lambda: target.copy_(source)


def compare(x: torch.Tensor, scheme: str) -> Iterator[list[str]]:
    q, theirs = db.quantize(x, scheme), peers.QUANTIZERS.get(scheme)
    works = {"quantize": functools.partial(db.quantize, x, scheme), "dequantize": q.dequantize}
    for title, ours in works.items():
        rivals = []
        if theirs:
            torch.compiler.reset()
            peer, given = (theirs, x) if title == "quantize" else (peers.dequantize, theirs(x))
            rivals = [functools.partial(f, given) for f in (peer, torch.compile(peer))]
        mine, moving, *others = race(ours, mover(x.nbytes + q.nbytes), *rivals)
        ratios = [f"{other / mine:.1f}x" for other in others] or ["", ""]
        yield [f"{title} {scheme}", duration(mine), *ratios, f"{mine / moving:.1f}x"]


def other_sizes(x: torch.Tensor, scheme: str) -> list[str]:
    sizes = x, x.repeat(10, 1), x[:64, :64].clone()
    works = [functools.partial(db.quantize, t, scheme) for t in sizes]
    usual, large, small, theirs = race(*works, lambda: peers.QUANTIZERS[scheme](sizes[2]))
    output, peak = in_new_process(PEAK.format(scheme))
    return [
        scheme,
        f"{large / usual:.1f}x",
        duration(small),
        duration(theirs),
        f"{peak / output:.2f}x",
    ]


if __name__ == "__main__":
    torch.manual_seed(0)
    x, chosen = torch.randn(2048, 2048, dtype=torch.bfloat16), sys.argv[1:] or SCHEMES
    print_table(
        ["Work", "Ours", "Over torchao, eager", "Over torchao, compiled", "Time over a copy's"],
        (row for scheme in chosen for row in compare(x, scheme)),
    )
    print_table(
        ["quantize", "Time at ten times the size", "64 x 64", "torchao's", "Peak over the output"],
        (other_sizes(x, scheme) for scheme in chosen if scheme in SCHEMES[:5]),
    )
