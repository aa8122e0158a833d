"""A transformer block with experts, in NVFP4 from input to output, beside the same in float64.

It runs on the CPU, and says how each step would run on two GPUs. That needs libcuda.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import dtype_bridge as db

TOKENS, WIDTH, HEADS, HIDDEN, EXPERTS = 128, 256, 2, 128, 4
SCALE = 2.0**-8  # A global scale that is known beforehand, so that cuDNN can quantize the output.
FUSED = {"out_scheme": "nvfp4", "out_scale": SCALE}


def nvfp4(x: Tensor, **options: Any) -> db.QuantizedTensor:
    return db.quantize(x, "nvfp4", **options)


def weight(*shape: int) -> db.QuantizedTensor:
    return nvfp4(torch.randn(shape) / shape[-1] ** 0.5, batch_dims=len(shape) - 2)


def normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x, [WIDTH], eps=1e-6)


torch.manual_seed(0)
qkv, out, router = weight(3 * WIDTH, WIDTH), weight(WIDTH, WIDTH), torch.randn(WIDTH, EXPERTS)
gate_up, down = weight(EXPERTS, 2 * HIDDEN, WIDTH), weight(EXPERTS, WIDTH, HIDDEN)
shared = weight(HIDDEN, WIDTH), weight(HIDDEN, WIDTH), weight(WIDTH, HIDDEN)


def step(title: str, operator: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    graph = db.graph(operator, *operands, **options)
    for gpu in ("h100", "b200"):
        s = graph.check(gpu)
        costs = f"{s.launches:3} launches {s.staged_bytes:10,} staged bytes"
        print(f"{title:14} {gpu} {s.status:8} by {s.route:6} {costs}")
    return operator(*operands, **options)


def block(x: db.QuantizedTensor) -> db.QuantizedTensor:
    skip = x.dequantize()
    heads = step("q, k and v", db.linear, nvfp4(normed(skip)), qkv, **FUSED).chunk(3 * HEADS, 1)
    q, k, v = db.stack(heads).reshape(3, HEADS, TOKENS, -1).chunk(3)
    mixed = step("attention", db.attention, q, k, v, is_causal=True)[0].transpose(0, 1).flatten(1)
    skip = step("projection", db.linear, nvfp4(mixed), out, residual=skip)

    choice, h = (normed(skip) @ router).argmax(1), nvfp4(normed(skip))
    order, offsets = choice.argsort(), choice.bincount(minlength=EXPERTS).cumsum(0).int()
    gate, up = step("experts, up", db.grouped_linear, h[order], gate_up, offsets).chunk(2, 1)
    hidden = nvfp4(functional.silu(gate) * up)
    skip = skip.index_add(0, order, step("experts, down", db.grouped_linear, hidden, down, offsets))

    hidden = step("shared, up", db.gated_linear, h, *shared[:2], **FUSED)
    return step("shared, down", db.linear, hidden, shared[2], residual=skip, **FUSED)


def reference(x: Tensor) -> Tensor:
    """Plain torch in float64, with values rounded to NVFP4 at the same places."""

    def rounded(x: Tensor, **options: Any) -> Tensor:
        return nvfp4(x, **options).dequantize()

    def times(x: Tensor, w: db.QuantizedTensor) -> Tensor:
        return x @ w.dequantize(torch.float64).mT

    heads = rounded(times(rounded(normed(x)), qkv), scale=SCALE).view(TOKENS, 3, HEADS, -1)
    mixed = functional.scaled_dot_product_attention(*heads.permute(1, 2, 0, 3), is_causal=True)
    x = x + times(rounded(mixed.transpose(0, 1).flatten(1)), out)
    h, own = rounded(normed(x)), ((normed(x) @ router.double()).argmax(1), torch.arange(TOKENS))
    gate, up = times(h, gate_up)[own].chunk(2, 1)  # Every expert runs, and each token keeps one.
    x = x + times(rounded(functional.silu(gate) * up), down)[own]
    hidden = rounded(functional.silu(times(h, shared[0])) * times(h, shared[1]), scale=SCALE)
    return rounded(x + times(hidden, shared[2]), scale=SCALE)


x = nvfp4(torch.randn(TOKENS, WIDTH))
y, expected = block(x), reference(x.dequantize(torch.float64))
equal = (y.dequantize(torch.float64) == expected).double().mean()
print(f"\n{y}\n{equal:.2%} of its values equal those of the float64 reference.")
