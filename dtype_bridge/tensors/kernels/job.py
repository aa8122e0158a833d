"""The one contract that the native, Triton and reference kernels all meet."""

from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.tensors.storage import as_bytes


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
    find_global: bool = False
    saturate: bool = True
    swizzled: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.rows, self.columns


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
