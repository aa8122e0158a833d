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


def _by_output(words: Tensor) -> Tensor:
    return nibbles(words).unflatten(1, (-1, 2, 4)).mT.flatten(1).mT.contiguous()


def _read(claimed: Scheme | None, words: Tensor, zeros: Tensor, scales: Tensor) -> QuantizedTensor:
    data, scales = pack(_by_output(words), 4), scales.t().contiguous()
    return quantized_from(claimed, data, scales, None, _by_output(zeros), element="uint4")


def weights(shards: Shards, method: str) -> Iterator[Weight]:
    layout = WeightLayout(SUFFIXES, (torch.int32,), _read)
    return weights_in(shards.headers, *[layout] * (method == "awq"))
