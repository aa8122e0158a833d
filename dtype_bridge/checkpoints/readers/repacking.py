"""Integer codes that another scheme holds as they are, so that they are not rounded again."""

import torch

from dtype_bridge.layouts.stored import Value
from dtype_bridge.tensors.casts import decode, encode, pack, unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, format_of


def repacked(stored: Value, scheme: object) -> QuantizedTensor | None:
    """Returns a matrix in `scheme` with the same values and scales, or None if there is none."""
    if not isinstance(stored, QuantizedTensor) or not isinstance(scheme, Scheme):
        return None
    if stored.scheme == scheme:
        return stored
    old, new = format_of(stored.scheme.element), format_of(scheme.element)
    has_same_groups = (stored.scheme.block, stored.scheme.scale) == (scheme.block, scheme.scale)
    are_integers = old.kind == new.kind == "int" and not scheme.zero_point
    if not (has_same_groups and are_integers and stored.ndim == 2 and len(scheme.block) == 1):
        return None
    columns = stored.shape[1]
    levels = decode(unpack(as_bytes(stored.data), old.bits)[:, :columns], old.name)
    if stored.zero_point is not None:
        zero_points = decode(as_bytes(stored.zero_point), old.name).view(len(levels), -1)
        group_size = columns if scheme.block == (-1,) else scheme.block[0]
        levels -= zero_points[:, torch.arange(columns, device=levels.device) // group_size]
    if levels.min() < new.min or levels.max() > new.max:
        return None
    data = pack(encode(levels, new.name), new.bits)
    return QuantizedTensor(data, stored.scale, scheme, shape=stored.shape)
