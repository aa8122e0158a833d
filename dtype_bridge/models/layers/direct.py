"""The short way from a converted linear layer to its kernel, where nothing has to see the call.

It keeps no tensor between calls, so a layer's tensors may be swapped, moved or offloaded at will.
Every such layer's call runs this, so it is terse.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import torch as compat
from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.functional import call_of, linear, matmul
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.leaf_calls import first_call, settings_key
from dtype_bridge.models.layers.activations import dtypes_for, input_format, rotated
from dtype_bridge.models.layers.frozen import FrozenParameter
from dtype_bridge.models.layers.storage import StoredWeight
from dtype_bridge.tensors.inputs import quantizer_for
from dtype_bridge.tensors.leaves import from_leaves

_PLAIN = Tensor, nn.Parameter, FrozenParameter
_DIRECT_CALL = "_direct_call"  # Where a StoredWeight keeps its own.
# The input, then the input's static scales, the weight's tensors and any bias -> the output.
_Run = Callable[[list[Tensor]], list[Tensor]]


class _DirectCall(NamedTuple):
    names: tuple[str, ...]  # Of the layer's tensors, in the order in which a run takes them.
    key: str  # Equal for layers that make the same call.
    changes_input: bool  # Whether it is cast or rotated.


def _direct_call_for(stored: StoredWeight) -> _DirectCall | None:
    entry = stored.entry
    lacks_scales = entry.is_static and not stored.input_names
    if stored.names is None or stored.sharding is not None or lacks_scales:
        return None
    names = *stored.static_names, *filter(None, stored.names)
    call = entry.scheme, entry.activations, entry.shape, entry.in_axis, stored.axis, stored.order
    return _DirectCall(names, repr((*call, names)), bool(entry.rotate or entry.compute))


def _first_run(
    layer: nn.Module, stored: StoredWeight, tensors: list[Tensor]
) -> tuple[_Run, list[Tensor]]:
    entry, static_end = stored.entry, 1 + len(stored.input_names)
    x, *static = tensors[:static_end]
    operand: Operand = x
    quantizer, leaves = None, tensors
    if entry.activations is not None:
        quantizer = quantizer_for(x, input_format(entry), bool(static))
        leaves = quantizer.found(x, static) + tensors[1:]
        operand = from_leaves(quantizer.request.spec, iter(leaves))
    w = stored.quantized(compat.own_tensors(layer), x.dtype)
    operator = linear if entry.in_axis == 1 else matmul
    multiply, results = first_call(call_of(operator, operand, w, layer.bias), leaves)
    if quantizer is None:
        return multiply, results
    found = quantizer.found
    return lambda tensors: multiply(found(tensors[0], tensors[1:static_end]) + tensors[1:]), results


def multiplied_directly(layer: nn.Module, stored: StoredWeight, x: Tensor) -> Tensor | None:
    """Returns the output of a Linear or a Conv1D, or None if the call has to go the general way."""
    known = vars(stored)
    if _DIRECT_CALL not in known:
        known[_DIRECT_CALL] = _direct_call_for(stored)
    direct = known[_DIRECT_CALL]
    if direct is None or type(x) is not Tensor or x.is_nested or compat.is_observed() or x.is_neg():
        return None
    # With a parametrization, the bias is none of the layer's tensors.
    bias = compat.parameters_of(layer).get("bias", layer)
    if bias is layer:
        return None
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    out_dtype = None
    if direct.changes_input or compat.is_any_autocast_enabled():
        dtype, out_dtype = dtypes_for(stored.entry, x)
        x = rotated(x.to(dtype), stored.entry.rotate)
    tensors = [x, *compat.tensors_named(layer, direct.names)]
    if bias is not None:
        tensors.append(bias)
    is_cuda = x.is_cuda
    signature = extension.signature(tensors, _PLAIN)
    key = direct.key, signature, is_cuda and settings_key(LINEAR, is_cuda)
    if (run := CACHE.calls[is_cuda].get(key)) is not None:
        (y,) = run(tensors)
    else:
        is_together = all(each is not None and each.device == x.device for each in tensors)
        if signature is None or not is_together or not x.is_floating_point():
            return None
        run, (y,) = _first_run(layer, stored, tensors)
        CACHE.calls[is_cuda].keep(key, run)
    return y if out_dtype is None else y.to(out_dtype)
