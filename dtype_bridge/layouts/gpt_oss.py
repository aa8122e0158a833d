"""gpt-oss: MXFP4 experts as blocks [E, N, K / 32, 16], for a model that holds them as [E, K, N]."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from dtype_bridge.layouts.config import NO_TARGET, Block, HfQuantization, LayerConfig, for_linears
from dtype_bridge.layouts.stored import RawTensors
from dtype_bridge.layouts.weight_layout import (
    FP4,
    Weight,
    WeightLayout,
    check_codes,
    quantized_from,
    weights_in,
)
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.storage import as_bytes

_BLOCK_BYTES = 16  # A block has 32 codes of 4 bits.


def _read(declared: Scheme | None, blocks: Tensor, scales: Tensor) -> QuantizedTensor:
    """Returns experts [E, K, N], quantized along K, from their FP4 `blocks` [E, N, K / 32, 16]."""
    check_codes(blocks, rank=3)
    return quantized_from(declared, as_bytes(blocks).flatten(-2), scales).mT


def weights(shards: RawTensors, config: HfQuantization | None) -> Iterator[Weight]:
    """Yields each stack of experts "x" that is stored as "x_blocks" and "x_scales"."""
    return weights_in(shards.headers, WeightLayout(("_blocks", "_scales"), FP4, _read, leaf=""))


def tensors(name: str, q: QuantizedTensor) -> dict[str, Tensor]:
    """Returns the tensors to store for MXFP4 experts `q` [E, K, N], by their names.

    They are the codes as bytes [E, N, K / 32, 16], and the scales as bytes [E, N, K / 32].
    """
    blocks = as_bytes(q.mT.data).unflatten(-1, (-1, _BLOCK_BYTES))
    scales = as_bytes(q.mT.scale)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def quantization_config(unquantized: Sequence[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(unquantized)}


def read_config(block: Block) -> HfQuantization:
    """Returns the rule of an "mxfp4" config, which quantizes only the experts."""
    return for_linears("mxfp4", block, dense=NO_TARGET, experts=LayerConfig(PRESETS["mxfp4"]))
