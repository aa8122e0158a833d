"""A block-scaled product with `tl.dot_scaled`, whose operands are loaded through TMA.

On a Blackwell GPU it runs and is checked. Elsewhere it is compiled for a B200.
"""

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

import dtype_bridge as db
from dtype_bridge import testing

TILE = tl.constexpr(128)  # Of the output's rows and columns, and of K.


@triton.jit
def load_tile(
    codes: tl.tensor, scales: tl.tensor, tile: tl.tensor, step: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns 128 rows of codes, and their scales as a plain grid."""
    tiles_per_step: tl.constexpr = scales.block_shape[2]
    swizzled = scales.load([0, tile, step * tiles_per_step, 0, 0])
    grid = (
        swizzled.reshape(tiles_per_step, 32, 4, 4)
        .trans(2, 1, 0, 3)
        .reshape(TILE, 4 * tiles_per_step)
    )
    return codes.load([tile * TILE, step * codes.block_shape[1]]), grid


@triton.jit
def product(
    a_codes: tl.tensor,
    a_scales: tl.tensor,
    b_codes: tl.tensor,
    b_scales: tl.tensor,
    c: tl.tensor,
    alpha: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    a_format: tl.constexpr,
    b_format: tl.constexpr,
) -> None:
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(depth, TILE)):
        a, a_scale = load_tile(a_codes, a_scales, tl.program_id(0), step)
        b, b_scale = load_tile(b_codes, b_scales, tl.program_id(1), step)
        total = tl.dot_scaled(a, a_scale, a_format, b.T, b_scale, b_format, total)
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    tl.store(c + row * columns + column, total * alpha)


def arguments(a: db.QuantizedTensor, b: db.QuantizedTensor, c: torch.Tensor) -> list[object]:
    left, right = db.triton_operand(a, (128, 128)), db.triton_operand(b, (128, 128))
    alpha = 1.0 if left.global_scale is None else float(left.global_scale * right.global_scale)
    descriptors = left.codes, left.scales, right.codes, right.scales
    return [*descriptors, c, alpha, c.shape[1], a.shape[1], left.format, right.format]


def ptx_for_b200(values: list[object]) -> str:
    named = dict(zip(product.arg_names, values, strict=True))
    constants = {name: value for name, value in named.items() if isinstance(value, str)}
    types = {
        name: "constexpr" if name in constants else mangle_type(value)
        for name, value in named.items()
    }
    source = triton.compiler.ASTSource(product, types, constants)
    return triton.compile(source, GPUTarget("cuda", 100, 32)).asm["ptx"]


if __name__ == "__main__":
    on_blackwell = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (10, 0)
    device = "cuda" if on_blackwell else "cpu"
    for scheme in "nvfp4", "mxfp8", "mxfp4":
        a, b = testing.operands(scheme, 256, 256, 512, device=device)
        c = torch.empty(256, 256, device=device)
        if on_blackwell:
            product[2, 2](*arguments(a, b, c))
            testing.assert_product(c, a, b)
            print(scheme, "is right")
        else:
            ptx = ptx_for_b200(arguments(a, b, c))
            print(
                scheme, "compiles to", next(word for word in ptx.split() if "block_scale" in word)
            )
