"""AWQ's int4: words [K, N / 8], each with its even outputs before its odd ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.config import HfQuantization, Packing
from dtype_bridge.layouts.gptq import SUFFIXES, codes_in
from dtype_bridge.layouts.stored import RawTensors
from dtype_bridge.layouts.weight_layout import (
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.plumbing.module_names import parent_of
from dtype_bridge.tensors.casts import pack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme


def _unpacked_by_output(words: Tensor) -> Tensor:
    """Returns codes [N, K], one in each byte, from words [K, N / 8]."""
    # A word holds its outputs as [[0, 2, 4, 6], [1, 3, 5, 7]], and the transpose of that is
    # [[0, 1], [2, 3], [4, 5], [6, 7]].
    evens_and_odds = codes_in(words, 4).unflatten(1, (-1, 2, 4))  # [K, N / 8, 2, 4]
    in_order = evens_and_odds.mT.flatten(1)  # [K, N]
    return in_order.mT.contiguous()


def _read(declared: Scheme | None, words: Tensor, zeros: Tensor, scales: Tensor) -> QuantizedTensor:
    """Returns the weight [N, K] from AWQ's tensors, which all have the outputs last."""
    data = pack(_unpacked_by_output(words), 4)
    scale = scales.t().contiguous()
    zero_point = _unpacked_by_output(zeros)
    return quantized_from(declared, data, scale, zero_point=zero_point, element="uint4")


def _read_divided(
    declared: Scheme | None, words: Tensor, zeros: Tensor, scales: Tensor, divisor: Tensor
) -> Tensor:
    """Returns the float32 weight with its columns divided, as AWQ divides the layer's inputs."""
    return _read(declared, words, zeros, scales).dequantize(torch.float32) / divisor.float()


def _layer_after(divisor: str, shards: RawTensors, layers: dict[str, Weight]) -> str:
    """Returns the name of the weight whose inputs the tensor called `divisor` divides.

    For "mlp.act.scales", that is the weight directly under "mlp" that has as many inputs as there
    are scales, such as "mlp.down_proj.weight". `layers` has the weights by name. Raises unless
    just one fits.
    """
    mlp_name = parent_of(parent_of(divisor))
    fitting = []
    for name, weight in layers.items():
        # A weight's first tensor is its `qweight` [K, N / 8], and the divisor is [K].
        qweight_header = shards.headers[str(weight.tensors[0])]
        has_as_many_inputs = qweight_header.shape[:1] == shards.headers[divisor].shape
        if parent_of(parent_of(name)) == mlp_name and has_as_many_inputs:
            fitting.append(name)
    if len(fitting) != 1:
        raise CheckpointError(f"{divisor} scales an activation, and no one layer follows that.")
    return fitting[0]


def weights(shards: RawTensors, config: HfQuantization | None) -> Iterator[Weight]:
    """Yields the weights of a checkpoint whose config says that AWQ packed them.

    An activation may have `scales` that divide its output. The weight after it is then read
    dequantized, with those folded in.
    """
    if config is None or config.packing is not Packing.AWQ:
        return
    layout = WeightLayout(SUFFIXES, (torch.int32,), _read)
    layers = {weight.name: weight for weight in weights_in(shards.headers, layout)}
    for name, header in shards.headers.items():
        # An activation's scales are a vector, whereas a weight's are [groups, N].
        is_divisor = name.endswith(".scales") and len(header.shape) == 1
        if is_divisor:
            weight = layers[_layer_after(name, shards, layers)]
            already_has_divisor = weight.read is _read_divided
            if already_has_divisor:
                raise CheckpointError(f"{name} is a second set of scales for {weight.name}.")
            reason = "AWQ's scales for its inputs are folded into it"
            # The divisor becomes one more argument of the function that reads the weight.
            layers[weight.name] = Weight(
                weight.name, [*weight.tensors, name], _read_divided, reason
            )
    yield from layers.values()
