"""AWQ's int4: words [K, N / 8], each with its even outputs before its odd ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import Shards
from dtype_bridge.checkpoints.publishers.gptq import SUFFIXES, nibbles
from dtype_bridge.checkpoints.publishers.weight_layout import (
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.tensors.casts import pack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme


def _unpacked_by_output(words: Tensor) -> Tensor:
    """Returns codes [N, K], one in each byte, from words [K, N / 8]."""
    # A word holds its outputs in the order 0, 2, 4, 6, 1, 3, 5, 7.
    evens_and_odds = nibbles(words).unflatten(1, (-1, 2, 4))
    in_order = evens_and_odds.mT.flatten(1)
    return in_order.mT.contiguous()


def _read(declared: Scheme | None, words: Tensor, zeros: Tensor, scales: Tensor) -> QuantizedTensor:
    data = pack(_unpacked_by_output(words), 4)
    scale = scales.t().contiguous()
    zero_point = _unpacked_by_output(zeros)
    return quantized_from(declared, data, scale, zero_point=zero_point, element="uint4")


def weights(shards: Shards, method: str) -> Iterator[Weight]:
    if method == "awq":
        yield from weights_in(shards.headers, WeightLayout(SUFFIXES, (torch.int32,), _read))
