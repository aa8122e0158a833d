"""The short way from a converted linear layer to its kernel, where nothing has to see the call.

It keeps no tensor between calls, so a layer's tensors may be swapped, moved or offloaded at will.

The general way is that of `forward.py`, which checks each call anew. The leaves of a quantized
tensor are the plain tensors that it is made of: its codes and scales. `stored` is a converted
weight's record, and its `entry` is the weight's plan. A static scale is fixed by calibration.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import torch as compat
from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.functional import call_of, linear, matmul
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.leaf_calls import first_call, settings_key
from dtype_bridge.models.layers.activations import compute_and_output_dtypes, input_format, rotated
from dtype_bridge.models.layers.frozen import FrozenParameter
from dtype_bridge.models.layers.storage import StoredWeight
from dtype_bridge.tensors.inputs import quantizer_for
from dtype_bridge.tensors.leaves import from_leaves

_PLAIN_TENSOR_TYPES = Tensor, nn.Parameter, FrozenParameter
_DIRECT_CALL = "_direct_call"  # Where a StoredWeight keeps its own.
# The input, then the input's static scales, the weight's tensors and any bias -> the output.
_Run = Callable[[list[Tensor]], list[Tensor]]


class _DirectCall(NamedTuple):
    """What a direct call needs to know of a layer. It is worked out once for each weight."""

    names: tuple[str, ...]  # Of the layer's tensors, in the order in which a run takes them.
    key: str  # Equal for layers that make the same call.
    changes_input: bool  # Whether the input is cast or rotated.


def _direct_call_for(stored: StoredWeight) -> _DirectCall | None:
    """Returns what the fast path needs to know of a layer, or None if the layer can never take it.

    It cannot if its weight is unquantized or sharded, or if calibration never gave its input the
    static scales that the plan asks for.
    """
    entry = stored.entry
    lacks_scales = entry.is_static and not stored.input_names
    # `names` are those of its codes and scales, and None for an unquantized weight.
    if stored.names is None or stored.sharding is not None or lacks_scales:
        return None
    weight_names = [name for name in stored.names if name is not None]
    names = (*stored.static_names, *weight_names)
    schemes = entry.scheme, entry.activations
    layout = entry.shape, entry.in_axis, stored.axis, stored.order
    return _DirectCall(
        names=names,
        key=repr((*schemes, *layout, names)),
        changes_input=bool(entry.rotate or entry.compute),
    )


def _first_run(
    layer: nn.Module, stored: StoredWeight, tensors: list[Tensor]
) -> tuple[_Run, list[Tensor]]:
    """Runs a call with all its checks, and returns a function that repeats it, and its results.

    `tensors` is [input, *its static scales, *the weight's codes and scales, any bias]. The function
    takes such a list, with the same shapes, strides and dtypes.
    """
    entry = stored.entry
    x = tensors[0]
    weight = stored.quantized(compat.own_tensors(layer), x.dtype)
    operator = linear if entry.in_axis == 1 else matmul  # A Conv1D's weight is transposed.
    if entry.activations is None:  # Only the weight is quantized.
        # `call_of` binds the arguments. `first_call` runs that, and gives a function to repeat it.
        return first_call(call_of(operator, x, weight, layer.bias), tensors)

    weight_start = 1 + len(stored.input_names)  # After the input and its static scales.
    static_scales = tensors[1:weight_start]
    quantizer = quantizer_for(x, input_format(entry), is_static=bool(static_scales))
    quantize_input = quantizer.found  # It gives the codes, and the scales that are not static.
    codes_and_dynamic_scales = quantize_input(x, static_scales)
    # The operator takes the same list, but with these in the place of x.
    leaves = codes_and_dynamic_scales + tensors[1:]
    # `from_leaves` takes only the input's codes and scales, from the front of that list.
    quantized_x = from_leaves(quantizer.request.spec, iter(leaves))
    multiply, results = first_call(call_of(operator, quantized_x, weight, layer.bias), leaves)

    def quantize_and_multiply(tensors: list[Tensor]) -> list[Tensor]:
        # It builds `leaves` as above, in one expression because every call runs it.
        return multiply(quantize_input(tensors[0], tensors[1:weight_start]) + tensors[1:])

    return quantize_and_multiply, results


def _can_be_prepared(tensors: list[Tensor]) -> bool:
    """Whether the input is floating, and all of the layer's tensors are on its device."""
    x = tensors[0]
    are_together = all(each is not None and each.device == x.device for each in tensors)
    return are_together and x.is_floating_point()


def multiplied_directly(layer: nn.Module, stored: StoredWeight, x: Tensor) -> Tensor | None:
    """The fast path of a Linear or a Conv1D. Returns its output, or None if it cannot run the call.

    The first call with given shapes, strides and dtypes is checked in full, and leaves a prepared
    run in the cache. Later calls only look that run up and call it.

    Every such layer's call runs this, so its steps are not functions of their own.
    """
    memo = vars(stored)  # The record is frozen, but its dict takes what is worked out from it.
    if _DIRECT_CALL not in memo:
        memo[_DIRECT_CALL] = _direct_call_for(stored)
    direct_call: _DirectCall | None = memo[_DIRECT_CALL]
    if direct_call is None:
        return None

    # Leave to `forward.py` the calls that a tensor subclass, a tracer or autograd has to see.
    if type(x) is not Tensor or x.is_nested or compat.is_observed():
        return None
    if x.is_neg():  # It is a view whose negation is not yet in its memory.
        return None
    parameters = compat.parameters_of(layer)
    if "bias" not in parameters:  # A parametrization computes it.
        return None
    bias = parameters["bias"]
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None

    # Collect the tensors: the input, its static scales, the weight's leaves and any bias.
    out_dtype = None  # None if the result needs no cast.
    if direct_call.changes_input or compat.is_any_autocast_enabled():
        compute_dtype, out_dtype = compute_and_output_dtypes(stored.entry, x)
        x = rotated(x.to(compute_dtype), stored.entry.rotate)
    tensors = [x, *compat.tensors_named(layer, direct_call.names)]
    if bias is not None:
        tensors.append(bias)

    # Look the prepared run up by their shapes, strides and dtypes, or else prepare it.
    is_cuda = x.is_cuda
    signature = extension.signature(tensors, _PLAIN_TENSOR_TYPES)  # None if one is of another type.
    # Those of torch's settings that the choice of a kernel depends on, such as TF32.
    gpu_settings = settings_key(LINEAR, is_cuda) if is_cuda else None
    run_key = direct_call.key, signature, gpu_settings
    prepared_runs = CACHE.calls[is_cuda]  # There is one cache for the CPU, and one for GPUs.
    run = prepared_runs.get(run_key)
    if run is not None:
        (y,) = run(tensors)
    elif signature is not None and _can_be_prepared(tensors):
        run, (y,) = _first_run(layer, stored, tensors)
        prepared_runs.keep(run_key, run)
    else:
        return None
    return y if out_dtype is None else y.to(out_dtype)
