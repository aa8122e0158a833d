"""GPTQ's int4: words [K / 8, N], and zero points that are stored one too low."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import CheckpointError, Shards
from dtype_bridge.checkpoints.publishers.weight_layout import (
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.tensors.casts import unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme

SUFFIXES = "qweight", "qzeros", "scales"


def nibbles(words: Tensor) -> Tensor:
    if words.dim() != 2 or words.dtype != torch.int32 or not words.numel():
        raise CheckpointError(
            f"Packed int4 is a matrix of int32, not {words.dtype}{list(words.shape)}."
        )
    return unpack(words.contiguous().view(torch.uint8), 4)


def _read(
    declared: Scheme | None, words: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | None
) -> QuantizedTensor:
    zero_point = ((nibbles(zeros).mT + 1) & 0xF).contiguous()
    data = words.t().contiguous().view(torch.uint8)
    scale = scales.t().contiguous()
    q = quantized_from(declared, data, scale, zero_point=zero_point, element="uint4")
    if groups is not None and not groups.is_meta:
        columns = q.shape[1]
        group_size = columns if q.scheme.block in ((), (-1,)) else q.scheme.block[-1]
        groups_in_order = torch.arange(columns, device="cpu") // group_size
        if not torch.equal(groups.long(), groups_in_order):
            raise CheckpointError(
                "Its g_idx reorders the columns (desc_act), which is not supported."
            )
    return q


def weights(shards: Shards, method: str) -> Iterator[Weight]:
    # GPTQ's and AWQ's tensors have the same names, so only the config tells them apart.
    if method == "gptq":
        layout = WeightLayout(SUFFIXES, (torch.int32,), _read, optional=("g_idx",))
        yield from weights_in(shards.headers, layout)
