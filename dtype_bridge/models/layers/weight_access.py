"""A converted layer's weight as others read it: as a lazy tensor, or as the QuantizedTensor."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dtype_bridge._compat import offloading
from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.distributed import assembled_dtensor, cut_along, gathered, is_dtensor
from dtype_bridge._compat.offloading.places import Place
from dtype_bridge._compat.torch import own_tensors
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.lazy_weight import LazyWeight, is_traced, traced_copy
from dtype_bridge.models.layers.sharding import is_cut_by_fsdp, local_weight
from dtype_bridge.models.layers.storage import Sharding, StoredWeight, stored_weights
from dtype_bridge.models.onnx.exporter import is_exporting_to_onnx
from dtype_bridge.models.onnx.layers import weight_values
from dtype_bridge.tensors.quantized import QuantizedTensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _local_values(stored: StoredWeight, tensors: Mapping[str, Tensor]) -> Tensor:
    """Returns the dequantized values of this rank's part of the weight."""
    return stored.decoded(local_weight(stored, tensors))


def _offloaded_weight(stored: StoredWeight, place: Place) -> QuantizedTensor:
    """Returns the weight, read from where it is offloaded onto the device that it runs on."""
    tensors = {name: place.read(name) for name in stored.tensor_names}
    return stored.quantized(tensors).to(place.device)


def _offloaded_values(stored: StoredWeight, place: Place) -> Tensor:
    return stored.decoded(_offloaded_weight(stored, place))


def _gathered_values(stored: StoredWeight, tensors: Mapping[str, Tensor]) -> Tensor:
    """Returns the dequantized values of the whole weight, gathered from every rank."""
    whole = {name: gathered(tensors[name]) for name in stored.tensor_names}
    return stored.decoded(stored.quantized(whole))


def _as_dtensor(
    values: Tensor, like: "DTensor", sharding: Sharding | None, shape: tuple[int, ...]
) -> Tensor:
    """Returns the weight as a DTensor of this whole shape, on the mesh of `like`.

    `values` is this rank's part of it. If `sharding` is None, it is all of it, and is replicated.
    """
    whole_on_each_rank = [cut_along(placement, None) for placement in like.placements]
    placements = whole_on_each_rank if sharding is None else sharding.placements
    weight = assembled_dtensor(values, like.device_mesh, placements, shape)
    if not is_traced():
        vars(weight)[hf.INITIALIZED_FLAG] = True  # So transformers does not initialize it anew.
    return weight


def _outline_of(stored: StoredWeight, sharding: Sharding | None, dtype: torch.dtype) -> Tensor:
    """Returns a meta tensor that is laid out as the weight is, or as this rank's part of it."""
    shape = stored.shape if sharding is None else sharding.local_shape
    memory_format = getattr(torch, stored.memory_format)
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format)


def lazy_weight(layer: nn.Module, stored: StoredWeight) -> Tensor:
    """Returns what the unconverted layer would hold now. That is a DTensor if the codes are.

    Its values are decoded at their first use. Under a tracer or an export to ONNX, they are decoded
    at once.
    """
    tensors = own_tensors(layer)
    if is_exporting_to_onnx():
        return weight_values(stored, tensors)
    if is_traced():  # Under a function mode, torch 2.11 cannot trace a subclass's attributes.
        tensors = {name: tensors[name].detach() for name in stored.tensor_names}
    # This empty tensor has the weight's dtype, and is moved and sharded with the codes.
    dtype_holder = tensors[stored.dtype_name]
    # FSDP's shards are gathered into the whole weight. Under tensor parallelism alone, each rank
    # decodes its own part.
    must_be_gathered = is_cut_by_fsdp(stored, tensors)
    sharding = None if must_be_gathered else stored.sharding

    offload_place = offloading.offload_place_of(layer)  # None unless the layer is offloaded.
    decode: Callable[[], Tensor]
    if offload_place is not None:
        # An offloaded weight reports the device that it runs on, as peft puts its adapters there.
        device = offload_place.device
        decode = functools.partial(_offloaded_values, stored, offload_place)
    else:
        device = dtype_holder.device
        read_values = _gathered_values if must_be_gathered else _local_values
        decode = functools.partial(read_values, stored, tensors)

    if is_traced():
        values = traced_copy(decode())  # Under torch.compile, a write to it is an error.
    else:
        outline = _outline_of(stored, sharding, dtype_holder.dtype)
        values = LazyWeight.of(outline, device, decode, is_the_weight=True)
    if is_dtensor(dtype_holder):
        return _as_dtensor(values, dtype_holder, sharding, stored.shape)
    return values


def _quantized_record(layer: nn.Module, name: str) -> StoredWeight:
    """Returns the record of the layer's quantized weight of this name, or raises if it has none."""
    if not isinstance(layer, nn.Module):
        raise ArgumentError(f"quantized_weight takes a layer, not a {type(layer).__name__}.")
    # A weight that was only cast to a plain dtype has no `names` of codes and scales.
    quantized_records = {
        weight: stored for weight, stored in stored_weights(layer).items() if stored.names
    }
    if name not in quantized_records:
        way_out = "Call models.convert, and pass the layer itself."
        if quantized_records:
            way_out = f"It has {' and '.join(map(repr, quantized_records))}."
        raise ArgumentError(f"This {type(layer).__name__} has no quantized {name!r}. {way_out}")
    return quantized_records[name]


def quantized_weight(layer: nn.Module, name: str = "weight") -> QuantizedTensor:
    """Returns a converted layer's weight, which shares the layer's memory.

    Under tensor parallelism it is this rank's part, and of an offloaded layer it is a read-only
    copy. The codes of a rotated layer are those of the weight after its rotation.
    """
    stored = _quantized_record(layer, name)
    # `_linked(is_copy=True)` marks a tensor as a copy, so that it refuses writes.
    if (place := offloading.offload_place_of(layer)) is not None:
        return _offloaded_weight(stored, place)._linked(is_copy=True)
    q = local_weight(stored, own_tensors(layer))
    # If a shard ends inside a tile of swizzled scales, this rank's scales were swizzled anew.
    has_copied_scales = stored.sharding is not None and stored.sharding.splits_tiles
    return q._linked(is_copy=True) if has_copied_scales else q
