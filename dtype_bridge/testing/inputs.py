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
    """Returns a matrix of finite codes in random order, each about as often as the others."""
    # `resize` repeats the codes or cuts them short. The first shuffle makes those it keeps random.
    codes = np.resize(generator.permutation(finite_codes(record)), math.prod(shape))
    return torch.from_numpy(generator.permutation(codes).reshape(shape))


def _unlike_neighbours(
    count: int, grid: tuple[int, int], generator: np.random.Generator
) -> NDArray[np.int64]:
    """Returns a grid of random indexes below `count`, in which no two neighbours are equal."""
    rows, blocks = grid
    # As on a chessboard, half the cells take even indexes and the others odd ones.
    parity = (np.arange(rows)[:, None] + np.arange(blocks)) % 2
    return 2 * generator.integers(count // 2, size=grid) + parity


def _float32_scales(
    largest_scale: float, grid: tuple[int, int], generator: np.random.Generator
) -> Tensor:
    """Returns distinct scales in random order, spread from `largest_scale` down to an eighth."""
    cells = math.prod(grid)
    # One random fraction is added to all ranks, so that even a lone scale depends on the seed.
    ranks = generator.permutation(cells).reshape(grid) + generator.random()
    return torch.from_numpy(largest_scale * 8 ** (-ranks / max(cells, 1))).float()


def _scale_codes(
    scale_format: Format,
    largest_scale: float,
    grid: tuple[int, int],
    generator: np.random.Generator,
) -> Tensor:
    """Returns random codes of 8-bit scales, each of which differs from its neighbours'.

    They are drawn from the largest scales up to `largest_scale`. If the format has too few of
    those, they are drawn from its smallest scales.
    """
    codes = finite_codes(scale_format)  # In the order of their values.
    positive_codes = codes[values_of_codes(codes, scale_format) > 0]
    fitting_count = int((values_of_codes(positive_codes, scale_format) <= largest_scale).sum())
    # Eight powers of two of E8M0, or three binades of E4M3.
    candidate_count = 8 if scale_format.mantissa_bits == 0 else 24
    # The candidates are consecutive codes that end with the last that fits, if enough of them fit.
    end = max(fitting_count, candidate_count)
    candidate_codes = positive_codes[end - candidate_count : end]
    return torch.from_numpy(candidate_codes[_unlike_neighbours(candidate_count, grid, generator)])


def _scales(scheme: Scheme, grid: tuple[int, int], generator: np.random.Generator) -> Tensor:
    """Returns varied scales, under which the largest code is worth up to `_LARGEST_VALUE`.

    They are float32 values or 8-bit codes, as the scheme has them.
    """
    scale_format = info(scheme.scale)
    largest_scale = _LARGEST_VALUE / info(scheme.element).max
    if scale_format.bits > 8:
        return _float32_scales(largest_scale, grid, generator)
    return _scale_codes(scale_format, largest_scale, grid, generator)


def _block_count(size: int, extent: int) -> int:
    """Returns how many blocks of `extent` values cover an axis. -1 spans the whole axis."""
    return 1 if extent == -1 else math.ceil(size / extent)


def _operand(
    scheme: Scheme, shape: tuple[int, int], global_scale: float, generator: np.random.Generator
) -> QuantizedTensor:
    """Returns a matrix of random codes and varied scales, with blocks along its rows.

    Each finite code occurs about equally often. `global_scale` is used only if the scheme has one.
    """
    element = info(scheme.element)
    # The block (32,) is 1 x 32, and (128, 128) stays as it is. -1 spans a whole axis.
    height, width = (1, *scheme.block)[-2:] if scheme.block else (-1, -1)
    grid = _block_count(shape[0], height), _block_count(shape[1], width)
    scale_shape = grid if scheme.block else ()
    scale = _scales(scheme, grid, generator).reshape(scale_shape)
    zero_point = None
    if scheme.zero_point:
        zero_point = _every_code(element, grid, generator).reshape(scale_shape)
    global_scale_tensor = None
    if scheme.global_scale:
        global_scale_tensor = torch.tensor(global_scale, dtype=torch.float32, device="cpu")
    data = pack(_every_code(element, shape, generator), element.bits)
    return QuantizedTensor(
        data, scale, scheme, global_scale=global_scale_tensor, zero_point=zero_point, shape=shape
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
