"""What a layer's weights are multiplied with in one call, without the padding."""

import functools
import typing
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.torch import tree_map_only
from dtype_bridge.models.calibration.runner import ModuleCall
from dtype_bridge.models.layers.experts import Experts, product, run_experts
from dtype_bridge.models.layers.kinds import is_known_class, kind_of
from dtype_bridge.models.subclasses import original_class


class WeightInput(NamedTuple):
    """What a weight is multiplied with."""

    x: Tensor
    offsets: Tensor | None = None  # For a stack of experts, where each expert's rows end.


def _real_tokens(batch: object) -> Tensor | None:
    """Returns a mask of the tokens that are not padding, if the batch has an attention_mask."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return mask != 0 if isinstance(mask, Tensor) and mask.numel() else None


def without_padding(x: Tensor, batch: object) -> Tensor:
    """Returns only the real tokens' rows, if `x` has a row for each token of a padded batch.

    `batch` is the model's input. With an attention_mask of [2, 5] that has 7 ones, an `x` of
    [2, 5, n] or [10, n] becomes [7, n]. A nested tensor gives the rows of all its parts. Any other
    tensor is returned as it is.
    """
    is_real = _real_tokens(batch)
    if x.is_nested:
        return torch.cat([part.flatten(0, -2) for part in x.unbind()])
    if is_real is None:
        return x
    flattened_shape = (is_real.numel(),)
    if x.shape[:-1] not in (is_real.shape, flattened_shape):
        return x
    return x.flatten(0, -2)[is_real.flatten().to(x.device)]


def unpadded_rows(x: Tensor, batch: object) -> Tensor:
    """Returns `x` as [rows, features], without padding. Its tokens may be flattened already."""
    real = without_padding(x, batch)
    return real.reshape(-1, real.shape[-1] if real.dim() else 1)


def _experts_argument_without_padding(num_experts: int, is_real: Tensor, x: Tensor) -> Tensor:
    """Drops the rows of padding tokens from one argument of a module of experts.

    `is_real` is False for padding. `x` is [tokens, n], or in Llama 4, which repeats the tokens for
    each expert, [num_experts * tokens, n]. Any other tensor is returned as it is.
    """
    tokens = is_real.numel()
    if x.dim() != 2 or len(x) not in (tokens, num_experts * tokens):
        return x
    repeats = len(x) // tokens
    return x[is_real.flatten().repeat(repeats).to(x.device)]


def inputs_of(call: ModuleCall) -> dict[str, WeightInput]:
    """Returns what each weight of a layer is multiplied with in this call, by its attribute.

    For a Linear that is {"weight": its first tensor argument}. It is empty where the input is
    unknown or not floating, as an embedding's is. For a stack of experts, this runs the experts.
    """
    kind = kind_of(call.module)  # It has the attributes of the layer's weights, and their axes.
    assert kind is not None
    if kind.batch_dims:  # A stack of experts.
        # The experts are run by our own code, which would not follow a custom forward.
        has_known_forward = is_known_class(original_class(call.module))
        return _inputs_of_experts(call, kind.in_axis) if has_known_forward else {}
    tensors = (x for x in (*call.args, *call.kwargs.values()) if isinstance(x, Tensor))
    first = next(tensors, None)
    has_one_weight = kind.weights == ("weight",)
    if first is None or not first.is_floating_point() or not has_one_weight:
        return {}
    return {"weight": WeightInput(first)}


def _inputs_of_experts(call: ModuleCall, in_axis: int) -> dict[str, WeightInput]:
    """Runs the experts on the real tokens, and returns what each stack was multiplied with.

    A stack, such as "down_proj", has a matrix for each expert, and its input features are on
    `in_axis`. Running is the only way to see that stack's input, which the module makes itself.
    """
    experts = typing.cast(Experts, call.module)
    inputs = {}

    def record_and_multiply(name: str, x: Tensor, offsets: Tensor) -> Tensor:
        inputs[name] = WeightInput(x, offsets)
        w = getattr(call.module, name).detach()
        # A grouped matmul: each expert's rows of x times its matrix of w, plus any bias.
        return product(experts, name, in_axis, x.to(w.dtype), w, offsets)

    args, kwargs = call.args, call.kwargs
    is_real = _real_tokens(call.batch)
    if is_real is not None:
        drop_padding = functools.partial(
            _experts_argument_without_padding, experts.num_experts, is_real
        )
        args, kwargs = tree_map_only(Tensor, drop_padding, (args, kwargs))
    run_experts(experts, record_and_multiply, *args, **kwargs)
    return inputs
