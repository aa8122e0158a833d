"""Operands on which a kernel cannot get its layouts wrong unnoticed.

With normal data, nine in ten MXFP8 scales are the same byte, so a kernel may misplace them freely.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.dtypes.registry import info
from dtype_bridge.tensors.casts import pack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme, as_scheme
from dtype_bridge.testing.exact import finite_codes, values_of_codes

_LARGEST_VALUE = 8.0  # About. Sums of such values fit float16.
# Neither is a power of two, the inverse of the other, or close to 1.
_GLOBAL_SCALES = 0.37, 0.59


def _every_code(record: Format, shape: tuple[int, int], generator: np.random.Generator) -> Tensor:
    codes = np.resize(generator.permutation(finite_codes(record)), math.prod(shape))
    return torch.from_numpy(generator.permutation(codes).reshape(shape))


def _unlike_neighbours(
    count: int, grid: tuple[int, int], generator: np.random.Generator
) -> NDArray[np.int64]:
    """Returns indexes below `count` that differ from those above, below and beside them."""
    rows, blocks = grid
    # As on a chessboard, half the cells take even indexes and the others odd ones.
    parity = (np.arange(rows)[:, None] + np.arange(blocks)) % 2
    return 2 * generator.integers(count // 2, size=grid) + parity


def _scales(scheme: Scheme, grid: tuple[int, int], generator: np.random.Generator) -> Tensor:
    record, largest = info(scheme.scale), _LARGEST_VALUE / info(scheme.element).max
    if record.bits > 8:
        exponents = generator.permutation(math.prod(grid)).reshape(grid) + generator.random()
        return torch.from_numpy(largest * 8 ** (-exponents / max(math.prod(grid), 1))).float()
    codes = finite_codes(record)
    values = values_of_codes(codes, record)
    codes, values = codes[values > 0], values[values > 0]
    count = 8 if record.mantissa_bits == 0 else 24
    end = max(int(np.searchsorted(values, largest, side="right")), count)
    return torch.from_numpy(codes[end - count : end][_unlike_neighbours(count, grid, generator)])


def _operand(
    scheme: Scheme, shape: tuple[int, int], global_scale: float, generator: np.random.Generator
) -> QuantizedTensor:
    element = info(scheme.element)
    block = (-1, -1) if not scheme.block else (1, *scheme.block)[-2:]
    rows, blocks = (
        1 if extent == -1 else math.ceil(size / extent)
        for size, extent in zip(shape, block, strict=True)
    )
    scale = _scales(scheme, (rows, blocks), generator)
    zero_point = _every_code(element, (rows, blocks), generator) if scheme.zero_point else None
    if not scheme.block:
        scale = scale.reshape(())
        zero_point = None if zero_point is None else zero_point.reshape(())
    return QuantizedTensor(
        pack(_every_code(element, shape, generator), element.bits),
        scale,
        scheme,
        global_scale=torch.tensor(global_scale, dtype=torch.float32, device="cpu")
        if scheme.global_scale
        else None,
        zero_point=zero_point,
        shape=shape,
    )


def operands(
    scheme: object, m: int, n: int, k: int, seed: int = 0, *, device: torch.device | str = "cpu"
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Returns a [m, k] and b [k, n], with blocks along k and plain scales.

    They hold every finite code, if they are large enough, and each block's scale differs from its
    neighbours'. `scheme` may be a pair, one for each operand.
    """
    if not all(type(size) is int and size >= 0 for size in (m, n, k, seed)):
        raise ArgumentError(f"m, n, k and seed are whole numbers from 0 up, not {(m, n, k, seed)}.")
    schemes = scheme if isinstance(scheme, tuple | list) else (scheme, scheme)
    if len(schemes) != 2:
        raise ArgumentError(f"scheme is one scheme or a pair of them, not {scheme!r}.")
    generator = np.random.default_rng(seed)
    a = _operand(as_scheme(schemes[0]), (m, k), _GLOBAL_SCALES[0], generator)
    w = _operand(as_scheme(schemes[1]), (n, k), _GLOBAL_SCALES[1], generator)
    return a.to(device), w.to(device).mT
