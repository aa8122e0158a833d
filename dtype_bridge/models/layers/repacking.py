"""Codes that a plan's scheme holds as they are, so that they are not rounded again."""

import torch

from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.tensors.casts import decode, encode, pack, unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, format_of


def _integers_in(stored: QuantizedTensor, scheme: Scheme) -> QuantizedTensor | None:
    """Returns the same levels and scales in another integer type. Groups are on the last axis."""
    old, new = format_of(stored.scheme.element), format_of(scheme.element)
    columns = stored.shape[-1]
    levels = decode(unpack(as_bytes(stored.data), old.bits)[..., :columns], old.name)
    if stored.zero_point is not None:
        zero_points = decode(as_bytes(stored.zero_point), old.name).view(*levels.shape[:-1], -1)
        group_size = columns if scheme.block == (-1,) else scheme.block[0]
        levels -= zero_points[..., torch.arange(columns, device=levels.device) // group_size]
    if levels.min() < new.min or levels.max() > new.max:
        return None
    data = pack(encode(levels, new.name), new.bits)
    return QuantizedTensor(data, stored.scale, scheme, shape=stored.shape)


def repacked(stored: QuantizedTensor, entry: LayerPlan) -> QuantizedTensor | None:
    """Returns a matrix or a stack in its entry's scheme with the same values, if there is such."""
    scheme = entry.scheme
    assert isinstance(scheme, Scheme)
    is_matrix = stored.ndim - entry.batch_dims == 2
    if not is_matrix or entry.rotate or entry.scale_rule or stored.data.is_meta:
        return None
    if stored.scheme == scheme:
        global_scale = stored.global_scale
        has_one_for_each_row = global_scale is not None and global_scale.dim() > entry.batch_dims
        return None if has_one_for_each_row else stored

    has_same_groups = (stored.scheme.block, stored.scheme.scale) == (scheme.block, scheme.scale)
    are_integers = format_of(stored.scheme.element).kind == format_of(scheme.element).kind == "int"
    if not (has_same_groups and are_integers and len(scheme.block) == 1) or scheme.zero_point:
        return None
    if entry.in_axis % stored.ndim == stored.ndim - 1:
        return _integers_in(stored, scheme)
    transposed = _integers_in(stored.mT, scheme)
    return None if transposed is None else transposed.mT
