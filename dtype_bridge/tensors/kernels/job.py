"""The one contract that the native, Triton and reference kernels all meet."""

from typing import NamedTuple

from torch import Tensor


class Buffers(NamedTuple):
    """Contiguous tensors. The caller allocates the outputs."""

    values: Tensor  # [batch, rows, columns], of a wide float type
    data: Tensor  # uint8 [batch, rows, bytes], each row padded to whole packs
    scale: Tensor | None = None  # float32 or uint8 codes, one for each block
    zero_point: Tensor | None = None  # uint8 codes, one for each block
    global_scale: Tensor | None = None  # float32


class Job(NamedTuple):
    element: str
    bits: int  # That a code takes in `data`: 8, or the element's own.
    block_rows: int
    block_columns: int
    scale: str = "float32"
    # "none" is a plain cast, "given" reads the scales, and the other rules find them.
    rule: str = "none"
    find_global: bool = False
    saturate: bool = True
    swizzled: bool = False
