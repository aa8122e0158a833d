"""The one contract that the native, Triton and reference kernels all meet.

The element is the format of the quantized values, and a code is the bits of one of them. A value is
(decoded code - zero point) * block scale * global scale. Swizzled scales lie in the 128 x 4 tiles
that tensor cores read. A program is one thread block of a Triton kernel.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, format_of, next_power_of_two

LARGEST_BLOCK = 16384  # The most values that one program of a GPU can hold.


class Job(NamedTuple):
    """What a kernel is to do with a batch of matrices whose blocks each share a scale."""

    element: str
    bits: int  # The bits that a code takes in `data`: 8, or the element's own width.
    batch: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    scale: str = "float32"
    # "none" is a plain cast, "given" reads the scales, and the other rules find them.
    rule: str = "none"
    find_global: bool = False  # Whether the kernel computes the global scale, or only reads it.
    saturate: bool = True
    swizzled: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.rows, self.columns

    @property
    def is_measured_first(self) -> bool:
        """Whether a GPU needs an extra launch first, to find the largest magnitudes.

        That is so for a global scale, and for the scale of a block too large for one program.
        """
        height = min(self.block_rows, self.rows)
        width = min(self.block_columns, self.columns)
        exceeds_one_program = next_power_of_two(height) * next_power_of_two(width) > LARGEST_BLOCK
        finds_scales = self.rule not in ("none", "given")
        return self.find_global or (exceeds_one_program and finds_scales)


class Buffers(NamedTuple):
    """Contiguous tensors of any shape. The caller allocates the outputs."""

    values: Tensor  # batch x rows x columns, in a float type of 16 bits or more
    data: Tensor  # The codes, each row padded to whole packs.
    scale: Tensor | None = None  # float32 or 8-bit codes, one for each block
    zero_point: Tensor | None = None  # 8-bit codes, one for each block
    global_scale: Tensor | None = None  # float32
    seed: Tensor | None = None  # One int64. With it, rounding is stochastic.

    def shaped(self, job: Job) -> "Buffers":
        """Returns views with values and codes as [batch, rows, ...], and all codes as uint8."""
        return self._replace(
            values=self.values.view(job.shape),
            data=self.data.view(torch.uint8).view(job.batch, job.rows, -1),
            scale=None if self.scale is None else as_bytes(self.scale),
            zero_point=None if self.zero_point is None else as_bytes(self.zero_point),
            global_scale=None if self.global_scale is None else self.global_scale.view(()),
        )


WIDEST_PIECE = 32  # The most values that one thread of the two-way kernel holds.
_LARGEST_HADAMARD = 64  # A transform has to fit in a row of that kernel's smallest tile.
SIGN_BITS = 0xD7E8  # Those of the 16 values that TransformerEngine negates before its transform.


class TwoWayJob(NamedTuple):
    """How a matrix is quantized along its rows, and along its columns."""

    scheme: Scheme
    # The scheme that the results are written in. It has the same values as `scheme`, in a form
    # that tensor cores take: with smaller blocks, or with E8M0 scales as float32.
    stored: Scheme
    swizzled: bool
    hadamard: int  # The size of the transform along the columns, or 1 for none.

    @property
    def measured(self) -> str:
        """What needs a first pass over the matrix to find its scale: "row", "tensor", or ""."""
        # The block (-1,) is a whole row, and the block () is the whole tensor.
        if self.scheme.block == (-1,):
            return "row"
        if self.scheme.global_scale or not self.scheme.block:
            return "tensor"
        return ""

    @property
    def fits_tiles(self) -> bool:
        """Whether the kernel that quantizes both directions in one pass can do this job.

        That kernel works on square tiles, whose side is 64 or 128 values.
        """
        block = self.scheme.block
        # The kernel takes blocks that lie within a tile, such as (32,) and (128, 128), and the
        # blocks (-1,) and (), which are a whole row and the whole matrix.
        is_tiled = len(set(block)) == 1 and block[0] in (16, 32, 64, 128)
        is_whole = block in ((), (-1,)) and not self.scheme.global_scale
        element_bits = format_of(self.scheme.element).bits
        has_supported_codes = element_bits in (4, 8) and not self.scheme.zero_point
        # Each thread writes its own swizzled scale, so it has to hold the whole width of a block of
        # `stored`, the scheme that the results are written in.
        can_store_scales = not self.swizzled or self.stored.block[-1] <= WIDEST_PIECE
        fits_block = (is_tiled or is_whole) and can_store_scales
        return fits_block and has_supported_codes and self.hadamard <= _LARGEST_HADAMARD


class OneWay(NamedTuple):
    """The outputs of one direction of a TwoWayJob, and its seed."""

    data: Tensor
    scale: Tensor
    global_scale: Tensor | None
    seed: Tensor | None
