"""The forward passes that stand in for those of the layers' own classes.

`stored` is a converted weight's record, which says which of the layer's tensors are its codes and
scales. Its `names` is None for a weight in a plain dtype, such as float16, which has neither. A cut
is how tensor parallelism has sharded a tensor, and `local` gives this rank's part of one.
`stored.entry` is the weight's plan, `weights` has a layer's records by attribute, and `tensors` has
the layer's own parameters and buffers. A static scale is fixed by calibration.
"""

import functools
import typing
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dtype_bridge._compat.distributed import assembled_dtensor, is_dtensor, local
from dtype_bridge._compat.torch import are_function_transforms_active, own_tensors
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.layers import experts
from dtype_bridge.models.layers.activations import (
    compute_and_output_dtypes,
    dequantized,
    input_format,
    rotated,
)
from dtype_bridge.models.layers.kinds import EMBEDDING, Bind, is_known_class, listed_kind
from dtype_bridge.models.layers.sharded_products import CutMatrix, sharded_lookup, sharded_product
from dtype_bridge.models.layers.sharding import local_weight
from dtype_bridge.models.layers.storage import StoredWeight
from dtype_bridge.models.static.replay import PathError
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.tensors.inputs import quantized_input
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.scaling import ScaleOptions
from dtype_bridge.tensors.shards import Cuts, quantize_part
from dtype_bridge.tensors.views.slicing import gathered

Tensors = Mapping[str, Tensor]  # A layer's own.
Weights = Mapping[str, StoredWeight]
# It takes the layer, its weights, and the arguments of its forward.
StandIn = Callable[..., Tensor]


def _local_input_scales(stored: StoredWeight, tensors: Tensors) -> ScaleOptions:
    """Returns the input's static scales as plain tensors, in the form `quantize_part` takes."""
    by_keyword = stored.input_scales(tensors)
    scales: dict[str, Any] = {keyword: local(scale) for keyword, scale in by_keyword.items()}
    return ScaleOptions(**scales)


def _input_operand(
    stored: StoredWeight, tensors: Tensors, x: Tensor, is_compiled: bool = False
) -> Operand:
    """Returns the input, or this rank's part of it, rotated and quantized if the plan says so.

    `is_compiled` says that torch.compile or torch.export is tracing the call, and that the result
    goes straight to one of our operators. Raises PathError if the input's scale is static and
    calibration never reached the layer.
    """
    entry = stored.entry
    if entry.rotate is not None:
        x = rotated(x, entry.rotate)
    if entry.activations is None:
        return x
    if not stored.input_names and entry.is_static:  # The layer holds no scale for its input.
        raise PathError(
            f"{shown(entry.module)} was called, but calibration never reached it, so its input "
            "has no scale. Calibrate on batches that take this path, or skip the layer."
        )
    static_scales = [tensors[name] for name in stored.static_names]
    if stored.sharding is not None:
        static_scales = [local(scale) for scale in static_scales]
        weight_cuts = Cuts.of(stored.sharding.mesh, stored.sharding.placements)
        # The input's last axis is cut as the weight's input axis is. None says that it is whole.
        input_cuts = weight_cuts.moved({entry.in_axis: -1})
        if input_cuts is not None:
            # This rank has only some columns, and a scale may span those of other ranks too.
            scale_options = _local_input_scales(stored, tensors)
            return quantize_part(x, entry.activations, input_cuts, scale_options)
    return quantized_input(x, input_format(entry), static_scales, for_operator=is_compiled)


def _weight_operand(
    stored: StoredWeight, tensors: Tensors, dtype: torch.dtype, is_compiled: bool = False
) -> Operand:
    """Returns the weight, or this rank's part of it, as an operator takes it.

    `is_compiled` says that the call is being traced. The codes and scales then stay the integers
    that the layer holds, so that the graph needs no nodes to view them in their own dtypes.
    """
    if stored.names is None:  # It has no codes: it was only cast, to float16, say.
        weight = tensors[stored.entry.weight]
        if stored.sharding is not None:
            weight = local(weight)
        return weight.to(dtype)
    # `held_groups` is 1 for all but a grouped transposed convolution with a scale for each row.
    if is_compiled and stored.sharding is None and stored.entry.held_groups == 1:
        return stored.quantized(tensors, dtype, for_operator=True)
    q = local_weight(stored, tensors, dtype)
    if stored.entry.held_groups == 1:
        return q
    # Such a convolution holds its groups on an extra axis, so it is dequantized.
    return stored.decoded(q)


def _cut_matrix(
    stored: StoredWeight, tensors: Tensors, x: Tensor, in_axis: int
) -> CutMatrix | None:
    """Returns the weight's sharding if the input `x` is a DTensor, and None for a plain tensor.

    transformers calls a sharded layer on plain ones too, and adds up the ranks' results itself.
    Raises if only one of the input and the weight is a DTensor.
    """
    is_distributed = is_dtensor(x)
    sharding = stored.sharding
    if sharding is None and not is_distributed:
        return None
    # The empty tensor that holds the weight's dtype is a DTensor exactly if the weight is.
    if sharding is None or is_distributed != is_dtensor(tensors[stored.dtype_name]):
        raise ArgumentError(
            f"Of the input and the weight of {shown(stored.entry.module)}, only one is a DTensor. "
            "Shard the layer with parallelize_module, and call it as a module."
        )
    if not is_distributed:
        return None
    return CutMatrix(sharding.mesh, sharding.placements, stored.shape, in_axis)


def _product(
    bind: Bind, layer: nn.Module, weights: Weights, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """The forward of a converted linear layer or convolution.

    `bind(layer, x, ...)` returns the input, padded if need be, and our operator with the layer's
    options, such as its stride, filled in. `weights` has the record of the converted weight.
    """
    stored = weights["weight"]
    tensors = own_tensors(layer)
    compute_dtype, out_dtype = compute_and_output_dtypes(stored.entry, x)

    def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
        """Runs the operator on plain tensors: the whole input and bias, or this rank's parts."""
        if x.dtype != compute_dtype:  # Comparing costs less than a call of `to` that does nothing.
            x = x.to(compute_dtype)
        x, operator = bind(layer, x, *args, **kwargs)
        # Under vmap and its kin, the operands are made as in eager mode.
        is_compiled = torch.compiler.is_compiling() and not are_function_transforms_active()
        input_operand = _input_operand(stored, tensors, x, is_compiled)
        weight_operand = _weight_operand(stored, tensors, compute_dtype, is_compiled)
        y = operator(input_operand, weight_operand, bias)
        assert isinstance(y, Tensor)
        if not stored.entry.fuse and torch.compiler.is_compiling():
            # The plan forbids fusing this layer. The fusion passes look only at the nodes that read
            # a result directly, so a view between the two keeps them apart.
            y = y.view_as(y)
        return y if y.dtype == out_dtype else y.to(out_dtype)

    # A bias that is None, or that a parametrization computes, is not among the layer's tensors.
    bias = tensors["bias"] if "bias" in tensors else typing.cast(Tensor | None, layer.bias)
    if bias is not None and stored.names is None:
        # With no `names` of codes, the layer was only cast. It adds its bias in its original dtype.
        bias = bias.to(tensors[stored.dtype_name].dtype)

    weight_cut = _cut_matrix(stored, tensors, x, stored.entry.in_axis)  # None unless on DTensors.
    if weight_cut is None:
        return multiply(x, bias)
    assert is_dtensor(x)
    # It calls `multiply` on this rank's part of the input, and makes a DTensor of the result.
    return sharded_product(multiply, x, bias, weight_cut)


def _expert_product(
    layer: nn.Module, weights: Weights, name: str, x: Tensor, offsets: Tensor
) -> Tensor:
    """Multiplies each expert's rows of `x` with its matrix in the stack of this name.

    `name` is an attribute such as "down_proj". The rows are sorted by expert, and `offsets` says
    where each expert's rows end.
    """
    stored = weights.get(name)
    tensors = own_tensors(layer)
    if stored is None:  # A checkpoint may hold one of the two stacks unquantized.
        # It gets a record with the settings of the quantized stack, but no scheme.
        (quantized_stack,) = weights.values()
        entry = replace(quantized_stack.entry, weight=name, scheme=None, activations=None)
        stored = StoredWeight(entry=entry, dtype_name=quantized_stack.dtype_name)
    compute_dtype, out_dtype = compute_and_output_dtypes(stored.entry, x)
    input_operand = _input_operand(stored, tensors, x.to(compute_dtype))
    weight_operand = _weight_operand(stored, tensors, compute_dtype)
    y = experts.product(layer, name, stored.entry.in_axis, input_operand, weight_operand, offsets)
    return y.to(out_dtype)


def _experts(layer: nn.Module, weights: Weights, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a module of experts, with our grouped products in place of its own."""
    multiply = functools.partial(_expert_product, layer, weights)
    return experts.run_experts(typing.cast(experts.Experts, layer), multiply, *args, **kwargs)


def _look_up(table: nn.Embedding, weights: Weights, indices: Tensor) -> Tensor:
    """Returns an embedding's rows. Where it can, it dequantizes only those asked for."""
    stored = weights["weight"]
    tensors = own_tensors(table)
    if stored.names is None:  # It has no codes: it was only cast, to float16, say.
        options = {"scale_grad_by_freq": table.scale_grad_by_freq, "sparse": table.sparse}
        rows = functional.embedding(indices, tensors["weight"], table.padding_idx, **options)
        return rows.to(tensors[stored.dtype_name].dtype)
    quantized_table = local_weight(stored, tensors)  # This rank's part of the quantized table.

    def rows_at(indices: Tensor) -> Tensor:
        # Single rows can be picked out only if the codes are packed along axis 1, within each row.
        is_packed_along_rows = axes_of(quantized_table.axis)[-1] == 1
        if not is_packed_along_rows:
            return functional.embedding(indices, quantized_table.dequantize())
        rows = gathered(quantized_table, 0, indices.reshape(-1)).dequantize()
        return rows.view(*indices.shape, quantized_table.shape[1])

    table_cut = _cut_matrix(stored, tensors, indices, in_axis=0)  # None unless on DTensors.
    if table_cut is None:
        return rows_at(indices)
    assert is_dtensor(indices)
    return sharded_lookup(rows_at, indices, table_cut)


def rounded_input(layer: nn.Module, stored: StoredWeight, x: Tensor) -> Tensor:
    """Returns the values of the quantized input, for a class that runs its own forward.

    Any rotation is undone again, as that forward reads the weight unrotated.
    """
    if stored.entry.activations is None:
        return x
    quantized = _input_operand(stored, own_tensors(layer), local(x))
    values = rotated(dequantized(quantized), stored.entry.rotate)
    if is_dtensor(x):
        return assembled_dtensor(values, x.device_mesh, x.placements, x.shape)
    return values


def stand_in_for(base: type[nn.Module]) -> StandIn | None:
    """Returns our replacement for the class's forward, or None if we do not know what it computes.

    The replacement takes the layer, the records of its weights, and the forward's arguments.
    """
    kind = listed_kind(base)  # Linear, convolution, embedding or Llama 4's experts, or else None.
    if not is_known_class(base):
        return None
    # The only known classes with no listed kind are transformers' other experts. Only a stack of
    # experts has `batch_dims`.
    if kind is None or kind.batch_dims:
        return _experts
    if kind is EMBEDDING:
        return _look_up
    assert kind.bind is not None
    return functools.partial(_product, kind.bind)
