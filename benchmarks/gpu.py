"""On a GPU: the layers of an 8B model, beside bfloat16 and the fastest peer that is installed.

The peers are torch's `scaled_mm` and torchao, if it is there. Name tables to run only those:
`python benchmarks/gpu.py weights attention`.
"""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import gpu_timing
import torch
from gpu_timing import Contender
from timing import Work, duration, print_table
from torch import Tensor, nn
from torch.nn import functional

import dtype_bridge as db

DEVICE = "cuda"
HIDDEN, INTERMEDIATE, HEADS, KEY_HEADS, HEAD_SIZE = 4096, 14336, 32, 8, 128
# [out, in] of k and v, of q and o, of gate and up, and of down.
WEIGHTS = (1024, HIDDEN), (HIDDEN, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
ROWS = 1, 16, 64, 4096
Rows = Iterator[list[str]]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def rotating(name: str, function: Callable[..., object], *weights: Any) -> Contender:
    """Each copy of the call has its own clones of `weights`."""

    def make() -> Work:
        return partial(function, *[weight.clone() for weight in weights])

    return Contender(name, make, sum(weight.nbytes for weight in weights))


def row(title: str, ours: Contender, bf16: Contender, peers: Sequence[Contender] = ()) -> list[str]:
    our_time = gpu_timing.seconds_of(ours)
    peer_times = {}
    for peer in peers:
        try:
            peer_times[peer.name] = gpu_timing.seconds_of(peer)
        except Exception as error:  # A peer need not support every GPU and shape.
            print(f"{peer.name} does not run {title}: {error!r:.200}", file=sys.stderr)
    fastest = min(peer_times, key=peer_times.__getitem__, default=None)
    over_peer = f"{peer_times[fastest] / our_time:.2f}x {fastest}" if fastest else ""
    return [title, duration(our_time), f"{gpu_timing.seconds_of(bf16) / our_time:.2f}x", over_peer]


def torchao_peers(scheme: str, x: Tensor, w: Tensor, nbytes: int) -> list[Contender]:
    """Its weight-only layer of as many bits, eager and compiled."""
    if importlib.util.find_spec("torchao") is None:
        return []
    from torchao import quantization

    if scheme == "fp8_row":
        config = quantization.Float8WeightOnlyConfig()
    else:
        config = quantization.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d")

    def make(linear: Callable[..., Tensor]) -> Work:
        layer = nn.Linear(1, 1, bias=False)
        layer.weight = nn.Parameter(w.clone(), requires_grad=False)
        quantization.quantize_(layer, config)
        return partial(linear, x, layer.weight)

    torch.compiler.reset()
    compiled = torch.compile(lambda x, weight: functional.linear(x, weight), dynamic=False)
    return [
        Contender("torchao", partial(make, functional.linear), nbytes),
        Contender("torchao, compiled", partial(make, compiled), nbytes),
    ]


def weights() -> Rows:
    """bfloat16 inputs, and a quantized weight."""
    for scheme in "nvfp4", "mxfp4", "int4_group", "fp8_row":
        for shape in WEIGHTS:
            w = random(*shape)
            q = db.quantize(w, scheme)
            for rows in ROWS:
                x = random(rows, shape[1])
                ours = rotating("ours", partial(db.linear, x), q)
                bf16 = rotating("bf16", partial(functional.linear, x), w)
                peers = torchao_peers(scheme, x, w, q.nbytes)
                yield row(f"{scheme} {shape}, M = {rows}", ours, bf16, peers)


def scaled_mm_peer(x: db.QuantizedTensor, w: db.QuantizedTensor) -> Contender:
    def make() -> Work:
        return partial(functional.scaled_mm, **db.scaled_mm_args(x, w.clone().mT))

    return Contender("scaled_mm", make, w.nbytes)


def products() -> Rows:
    """Both operands are quantized."""
    pairs = [("fp8_row", "fp8_row"), ("fp8_group", "fp8_block")]
    if torch.cuda.get_device_capability() >= (10, 0):
        pairs += [("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")]
    for x_scheme, w_scheme in pairs:
        swizzle = not w_scheme.startswith("fp8")
        for shape in WEIGHTS:
            w = random(*shape)
            quantized_w = db.quantize(w, w_scheme, swizzle=swizzle)
            for rows in ROWS:
                x = random(rows, shape[1])
                quantized_x = db.quantize(x, x_scheme, swizzle=swizzle)
                ours = rotating("ours", partial(db.linear, quantized_x), quantized_w)
                bf16 = rotating("bf16", partial(functional.linear, x), w)
                peer = scaled_mm_peer(quantized_x, quantized_w)
                yield row(f"{x_scheme} x {w_scheme} {shape}, M = {rows}", ours, bf16, [peer])


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(x @ gate.mT) * (x @ up.mT)


def with_residual(x: Tensor, residual: Tensor, w: Tensor) -> Tensor:
    return torch.addmm(residual, x, w.mT)


def layers() -> Rows:
    """The fused halves of an MLP, with NVFP4 weights."""
    up, down = random(INTERMEDIATE, HIDDEN), random(HIDDEN, INTERMEDIATE)
    quantized_up, quantized_down = db.quantize(up, "nvfp4"), db.quantize(down, "nvfp4")
    for rows in ROWS:
        x, hidden = random(rows, HIDDEN), random(rows, INTERMEDIATE)
        ours = rotating("ours", partial(db.gated_linear, x), quantized_up, quantized_up)
        yield row(f"gated_linear, M = {rows}", ours, rotating("bf16", partial(swiglu, x), up, up))
        ours = rotating("ours", partial(db.linear, hidden, residual=x), quantized_down)
        bf16 = rotating("bf16", partial(with_residual, hidden, x), down)
        yield row(f"linear with a residual, M = {rows}", ours, bf16)


def experts() -> Rows:
    """128 experts of 768 x 2048, as in Qwen3-30B-A3B. Before Hopper torch cannot capture them."""
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        return
    stack = random(128, 768, 2048)
    for scheme in "nvfp4", "fp8_row":
        quantized = db.quantize(stack, scheme, batch_dims=1)
        for rows in 8, 512, 32768:
            x = random(rows, 2048)
            offsets = torch.arange(1, 129, dtype=torch.int32, device=DEVICE) * rows // 128
            ours = rotating("ours", partial(db.grouped_linear, x, offsets=offsets), quantized)
            bf16 = rotating("bf16", partial(functional.grouped_mm, x, offs=offsets), stack.mT)
            yield row(f"{scheme}, {rows} rows", ours, bf16)


def attention() -> Rows:
    """One new token for each sequence, over a full cache."""
    for batch, length in (1, 32768), (8, 8192), (64, 1024):
        q, cache = random(batch, HEADS, 1, HEAD_SIZE), random(batch, KEY_HEADS, length, HEAD_SIZE)
        lengths = torch.full((batch,), length, dtype=torch.int32, device=DEVICE)
        attend = partial(functional.scaled_dot_product_attention, q, enable_gqa=True)
        bf16 = rotating("bf16", attend, cache, cache)
        for scheme in "bf16", "fp8", "fp8_row", "nvfp4":
            quantized = cache if scheme == "bf16" else db.quantize(cache, scheme)
            ours = rotating("ours", partial(db.attention, q, lengths=lengths), quantized, quantized)
            yield row(f"{scheme} cache, {batch} x {length} keys", ours, bf16)


def convolutions() -> Rows:
    """ResNet's 3 x 3 layers, with a bias and relu, on 64 images."""
    for channels, size in (64, 56), (128, 28), (256, 14), (512, 7):
        x = random(64, size, size, channels).permute(0, 3, 1, 2)
        w, bias = random(channels, 3, 3, channels).permute(0, 3, 1, 2), random(channels)
        quantized_w = db.quantize(w, "int8_row", axis=(1, 2, 3))
        conv = partial(db.conv, w=quantized_w, bias=bias, activation="relu", padding=1)
        ours = rotating("ours", conv, db.quantize(x, "int8"))
        plain = partial(functional.conv2d, weight=w, bias=bias, padding=1)
        bf16 = rotating("bf16", lambda x, plain=plain: plain(x).relu_(), x)
        yield row(f"int8, {channels} x {size} x {size}", ours, bf16)


def casts() -> Rows:
    """Here bfloat16 stands for a copy of the tensor."""
    x = random(INTERMEDIATE, HIDDEN)
    copy = rotating("bf16", Tensor.clone, x)
    for scheme in "fp8_row", "mxfp8", "mxfp4", "nvfp4":
        ours = rotating("ours", partial(db.quantize, scheme=scheme), x)
        yield row(f"quantize {scheme}", ours, copy)
        ours = rotating("ours", db.QuantizedTensor.dequantize, db.quantize(x, scheme))
        yield row(f"dequantize {scheme}", ours, copy)


TABLES = {
    table.__name__: table
    for table in (weights, products, layers, experts, attention, convolutions, casts)
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    if unknown := set(sys.argv[1:]) - set(TABLES):
        raise SystemExit(f"There is no table {min(unknown)}. Choose from {', '.join(TABLES)}.")
    torch.backends.cudnn.benchmark = True
    warnings.simplefilter("ignore", db.EmulationWarning)
    print(torch.cuda.get_device_name())
    with torch.no_grad():
        for name in sys.argv[1:] or TABLES:
            print_table([name, "Ours", "Speed over bf16", "Over the fastest peer"], TABLES[name]())
