"""The class that a linear layer has while it is on a recipe.

A recipe says how the input, the weight and the output's gradient are quantized. Under tensor
parallelism, a weight's cut says how it is sharded among the ranks. Fused layers, such as q, k and
v, are those that share one tensor-level scale.
"""

import functools
import math
import typing
from typing import Any, NamedTuple

from torch import Tensor, nn

from dtype_bridge._compat import offloading
from dtype_bridge._compat.distributed import is_dtensor, local
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.nested import over_nested
from dtype_bridge.models.layers.sharded_products import CutMatrix, sharded_product
from dtype_bridge.models.layers.sharding import cuts_fall_on
from dtype_bridge.models.subclasses import RECIPE_SETTINGS, Derived
from dtype_bridge.tensors.shards import Cuts
from dtype_bridge.training.aware import Details
from dtype_bridge.training.products import multiply
from dtype_bridge.training.recipes import Recipe


class LayerSettings(NamedTuple):
    recipe: Recipe
    is_transposed: bool  # Whether the weight is [in, out].
    details: Details  # Its static input scales, scale rule and rotation.
    fused: tuple[nn.Module, ...]  # Those that share a tensor-level scale with it, itself included.
    # How tensor parallelism had cut the weight when it was converted. transformers takes a layer's
    # DTensors off for some of its calls.
    cut: CutMatrix | None = None


def settings_of(layer: nn.Module) -> LayerSettings | None:
    """Returns what `training.convert` stored on the layer, or None if it is not on a recipe."""
    return vars(layer).get(RECIPE_SETTINGS)


def _as_out_by_in(layer: Any, weight: Tensor) -> Tensor:
    return weight.mT if layer._dtype_bridge_training.is_transposed else weight


def weight_of(layer: Any) -> Tensor:
    """Returns the weight of a layer that is on a recipe, as [out, in]."""
    return _as_out_by_in(layer, layer.weight)


def cut_of(layer: Any, is_transposed: bool) -> CutMatrix | None:
    """Returns how tensor parallelism has sharded the layer's weight, or None if it is no DTensor.

    `is_transposed` says that the weight is [in, out].
    """
    weight = layer.weight
    if not is_dtensor(weight):
        return None
    in_axis = 0 if is_transposed else 1
    return CutMatrix(weight.device_mesh, weight.placements, weight.shape, in_axis)


def _shard_size_multiple(recipe: Recipe, is_input_axis: bool, rotate: int | None) -> int:
    """Returns the number that each rank's share of an axis of the weight must be a multiple of.

    No quantization block or rotation may span two ranks. With MXFP8 it is 32 along either axis.
    `rotate` is the size of the Hadamard rotation along the input axis, or None. A scheme's `block`
    has an extent for each axis that it spans: (32,), (128, 128), or () for one scale in all.

    `is_input_axis` says whether the axis is the weight's input features, or else its outputs.
    """
    extents: tuple[int, ...]
    if is_input_axis:
        input_block = () if recipe.input is None else recipe.input.block
        extents = (*recipe.weight.block, *input_block, rotate or 1)
    elif recipe.gradient is not None:  # The backward pass quantizes along the output axis.
        extents = (*recipe.weight.block, *recipe.gradient.block)
    else:  # With no backward pass to quantize, only two-dimensional blocks span outputs.
        extents = recipe.weight.block[:-1]
    # An extent of -1 is a whole row, whose scale the ranks can share, so it counts as 1.
    return math.lcm(*[max(extent, 1) for extent in extents])


def check_cut(cut: CutMatrix, recipe: Recipe, rotate: int | None) -> None:
    """Raises ArgumentError, on every rank, if sharding splits a block along either weight axis."""
    for axis, size in enumerate(cut.shape):
        is_input_axis = axis == cut.in_axis
        unit = _shard_size_multiple(recipe, is_input_axis, rotate)
        if not cuts_fall_on(unit, size, axis, cut.mesh, cut.placements):
            raise ArgumentError(
                f"A layer of shape {list(cut.shape)} cannot be sharded on the recipe {recipe}: "
                f"cutting axis {axis} among {cut.mesh.size()} ranks falls inside a block of "
                f"{unit}. Use fewer ranks or another recipe, or skip the layer."
            )


def _out_by_in_cuts(cut: CutMatrix) -> Cuts | None:
    """Returns how ranks divide the weight seen as [out, in], or None if each has all of it."""
    out_axis = 1 - cut.in_axis
    return Cuts.of(cut.mesh, cut.placements).moved({out_axis: 0, cut.in_axis: 1})


def _weight_of_sibling(layer: nn.Module) -> Tensor:
    """Returns a fused layer's weight as [out, in], even while a hook has offloaded it."""
    offloaded_tensors = offloading.offload_place_of(layer)
    if offloaded_tensors is None:
        return weight_of(layer)
    return _as_out_by_in(layer, offloaded_tensors.read("weight"))


class Trained(Derived):
    """A linear layer whose products are quantized. Its parameters are the original's."""

    _dtype_bridge_training: LayerSettings | None = None

    def extra_repr(self) -> str:
        settings = self._dtype_bridge_training
        recipe = None if settings is None else f"recipe={settings.recipe}"
        return ", ".join(filter(None, [super().extra_repr(), recipe]))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Returns the layer's output on its recipe, for a plain, nested or distributed input.

        The one input may come by any keyword. With another number of arguments, or once the recipe
        is taken off, the original `forward` runs.
        """
        settings = self._dtype_bridge_training
        arguments = [*args, *kwargs.values()]
        if settings is None or len(arguments) != 1:
            return super().forward(*args, **kwargs)
        (x,) = arguments
        bias = typing.cast(Tensor | None, self.bias)
        # Layers such as q, k and v may share one tensor-level scale, which needs all their weights.
        fused_weights = [_weight_of_sibling(layer) for layer in settings.fused if layer is not self]
        # `cut` says how tensor parallelism shards the weight, or is None. transformers unwraps a
        # DTensor weight for some calls, and the cut that `convert` saw then applies.
        cut = cut_of(self, settings.is_transposed) or settings.cut
        weight_cuts = None
        if cut is not None:
            # This raises if the shards split a block.
            check_cut(cut, settings.recipe, settings.details.rotate)
            weight_cuts = _out_by_in_cuts(cut)
        w = weight_of(self)  # As [out, in].

        def product(local_x: Tensor, bias: Tensor | None) -> Tensor:
            # If x is a DTensor, `local_x` is this rank's shard, and needs the weight's shard.
            local_w = local(w) if is_dtensor(x) else w
            return multiply(
                local_x,
                local_w,
                bias,
                settings.recipe,
                settings.details,
                fused_weights,
                weight_cuts,
            )

        if cut is not None and is_dtensor(x):
            # This runs `product` on each rank's shards, and makes a DTensor of the results.
            return sharded_product(product, x, bias, cut)
        if isinstance(x, Tensor) and x.is_nested:
            # This runs `product` on the plain tensors inside x, and nests the results as x is.
            return over_nested(functools.partial(product, bias=bias), x)
        return product(x, bias)
