"""How a converted layer holds a weight: which of its own tensors are what, and how they are read.

Codes and scales are held as integers, which no cast of a model changes, and contiguous, as FSDP and
safetensors need. Those with an axis are Parameters, so that they are sharded and offloaded. A
scale for the whole tensor is a buffer. Their names spell out the scheme, so a state dict of
another scheme has other keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.tensors.base import Links
from dtype_bridge.tensors.layout import Axis, layout_of, normalize_axis
from dtype_bridge.tensors.leaves import for_operators_alone, from_leaves
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.hadamard import hadamard
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, inverse
from dtype_bridge.tensors.views.shapes import with_scale_tiles

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement

WEIGHTS = "_dtype_bridge_weights"  # The attribute of a converted layer: name -> StoredWeight.
SCALES = "stored_operator_scales"  # The buffer of a module that has quantized operators.
KV_CACHE = "stored_kv_cache"  # The child of an attention module that has its cache's scales.
SWIZZLED = "_128x4"  # Ends the name of swizzled scales.
STATIC_KEYWORDS = "scale", "global_scale", "zero_point"
TILE_ROWS, TILE_COLUMNS = 128, 4  # Of scales.


def prefix_of(weight: str) -> str:
    """Returns what the name of each tensor that is stored for this weight begins with."""
    return f"stored_{weight}_"


def as_integers(tensor: Tensor) -> Tensor:
    """Returns the bits of codes or scales, as uint8 or int32."""
    return tensor.view(torch.int32) if tensor.dtype == torch.float32 else as_bytes(tensor)


def from_integers(bits: Tensor) -> Tensor:
    """Undoes `as_integers` for float32, which is held as int32. Bytes are returned as they are."""
    return bits.view(torch.float32) if bits.dtype == torch.int32 else bits


def _scales_label(scheme: Scheme) -> str:
    """Returns the scales' format and what each covers: "float32_per_row", "float32_per_128x128"."""
    sizes = ["row" if size == -1 else str(size) for size in scheme.block]
    reach = "x".join(sizes) if sizes else "tensor"
    return f"{format_of(scheme.scale).name}_per_{reach}"


class TensorNames(NamedTuple):
    """The names of a quantized weight's tensors, by the fields of a QuantizedTensor."""

    data: str
    scale: str
    global_scale: str | None
    zero_point: str | None

    @classmethod
    def of(cls, entry: LayerPlan) -> "TensorNames":
        """Returns the names for this entry's weight, which spell out its scheme."""
        scheme = entry.scheme
        prefix = prefix_of(entry.weight)
        assert isinstance(scheme, Scheme)
        rotation = f"_rotated_{entry.rotate}" if entry.rotate else ""
        layout = SWIZZLED if entry.is_swizzled else ""
        return cls(
            data=f"{prefix}data_{format_of(scheme.element).name}{rotation}",
            scale=f"{prefix}scale_{_scales_label(scheme)}{layout}",
            global_scale=f"{prefix}global_scale" if scheme.global_scale else None,
            zero_point=f"{prefix}zero_point" if scheme.zero_point else None,
        )


def input_scale_name(entry: LayerPlan, keyword: str) -> str:
    """Returns the name of the layer's tensor that holds a static scale of its input.

    `keyword` is the argument of `quantize` that takes it: "scale", "global_scale" or "zero_point".
    An example is "stored_weight_input_scale_for_int8_float32_per_tensor".
    """
    scheme = entry.activations
    assert scheme is not None
    label = f"{format_of(scheme.element).name}_{_scales_label(scheme)}"
    return f"{prefix_of(entry.weight)}input_{keyword}_for_{label}"


class Sharding(NamedTuple):
    """How tensor parallelism has cut a weight."""

    mesh: "DeviceMesh"
    placements: tuple["Placement", ...]  # Those that the unquantized weight would have.
    local_shape: tuple[int, ...]
    # Whether a cut falls inside a tile of swizzled scales. Every rank then holds all of them.
    splits_tiles: bool


@dataclass(eq=False)
class Tie:
    """Tied weights have the same one, even once offloading has given each its own tensors."""

    is_shared: bool = False


def _split_into_bands(swizzled_scales: Tensor, weight_rows: int) -> Tensor:
    """Returns flat swizzled scales with one row for each band of 128 rows of the weight.

    Tensor parallelism can then cut them between bands. For a weight of 256 rows, scales of the
    shape [1024] become [2, 512].
    """
    bands = ceil_div(weight_rows, TILE_ROWS)
    scales_per_band = swizzled_scales.shape[-1] // max(bands, 1)
    return swizzled_scales.unflatten(-1, (bands, scales_per_band))


def name_of_format(memory_format: torch.memory_format) -> str:
    return str(memory_format).removeprefix("torch.")


@dataclass(frozen=True, kw_only=True)
class StoredWeight:
    """All that a layer knows of a converted weight besides its tensors. Pickles hold it."""

    entry: LayerPlan
    # An empty floating Parameter that comes before the others. Casts of the model act on it, so it
    # has the dtype that the ordinary layer's weight would have.
    dtype_name: str
    input_names: dict[str, str] = field(default_factory=dict)  # By the keywords of `quantize`.
    trainable: bool = True  # Whether the weight that `restore` makes requires a gradient.
    sharding: Sharding | None = None

    # The rest is for a quantized weight. One in a plain dtype stays the layer's own Parameter.
    names: TensorNames | None = None  # Of its codes and scales. None means a plain dtype.
    axis: Axis = -1  # The axis, or axes, along which it is quantized.
    order: tuple[int, ...] = ()  # The weight's axes, in the order in which its tensors have them.
    memory_format: str = "contiguous_format"  # The original's, by name: pickle takes no format.
    tie: Tie = field(default_factory=Tie)

    def __getstate__(self) -> dict[str, object]:
        """Returns only the fields, without what `direct.py` has cached on the instance."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def tensor_names(self) -> list[str]:
        """The names of its dtype tensor, its codes and scales, and its input's static scales."""
        of_weight = [name for name in self.names or () if name is not None]
        return [self.dtype_name, *of_weight, *self.input_names.values()]

    def tied_to(self, first: "StoredWeight") -> "StoredWeight":
        """Returns a copy of this record that describes the codes and scales of the weight `first`.

        It is for tied weights, which all hold the tensors that were made for the first of them.
        """
        return replace(self, names=first.names, axis=first.axis, order=first.order, tie=first.tie)

    def input_scales(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the arguments that make `quantize` use the input's static scales."""
        return {keyword: from_integers(tensors[name]) for keyword, name in self.input_names.items()}

    @property
    def static_names(self) -> list[str]:
        """The names of the input's static scale, and then of any zero point."""
        return [
            self.input_names[keyword] for keyword in STATIC_KEYWORDS if keyword in self.input_names
        ]

    def _in_weights_order(self, held: Tensor) -> Tensor:
        """Returns a view of codes or scales with their axes in the order of the weight's.

        With the `order` (0, 2, 3, 1), codes that are held as [O, H, W, I] become [O, I, H, W].
        """
        is_permuted = held.dim() == len(self.order) and list(self.order) != sorted(self.order)
        return held.permute(inverse(self.order)) if is_permuted else held

    def _leaves(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns the codes and scales as the integers that they are held as.

        The list has the codes, the scales, and then any global scale or zero points. Their axes are
        in the weight's order, and swizzled scales are flat for each matrix.
        """
        names = self.names
        assert names is not None
        data = self._in_weights_order(tensors[names.data])
        leaves = [data]
        for name in names.scale, names.global_scale, names.zero_point:
            if name is None:
                continue
            held = tensors[name]
            if name.endswith(SWIZZLED):
                leaves.append(held.flatten(-2))
            elif held.dim():
                leaves.append(self._in_weights_order(held))
            else:  # A scalar is a buffer, which offloading leaves behind, so it follows the codes.
                leaves.append(held if held.device == data.device else held.to(data.device))
        return leaves

    def quantized(
        self,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype | None = None,
        shape: tuple[int, ...] | None = None,
        for_operator: bool = False,
    ) -> QuantizedTensor:
        """Returns the weight as a QuantizedTensor, built from the layer's codes and scales.

        `tensors` are the layer's own, by name, and `shape` is given if they are a shard. `dtype` is
        what the result dequantizes to, by default the dtype that the unconverted weight would have.

        With `for_operator`, the codes and scales stay the integers that they are held as. Only one
        of our operators, in a graph that is being traced, can take such a result.
        """
        scheme = self.entry.scheme
        assert self.names is not None and isinstance(scheme, Scheme)
        # Detaching gives plain tensors: under a function mode, Dynamo cannot ask a subclass of
        # Parameter for its device.
        detached = {name: tensors[name].detach() for name in self.names if name}
        leaves = self._leaves(detached)
        links = None  # It tells the operator whether the original weight was channels-last.
        has_image_axes = leaves[0].dim() > 3  # Only then may the original have been channels-last.
        if has_image_axes:
            memory_format = getattr(torch, self.memory_format)
            # The weight's format, and then that of an unbatched image, which a weight is not.
            links = Links(source_formats=(memory_format, torch.contiguous_format))
        spec = QuantizedSpec(
            scheme,
            torch.Size(shape or self.entry.held_shape),
            self.axis,
            dtype or tensors[self.dtype_name].dtype,
            swizzled=self.names.scale.endswith(SWIZZLED),
        )
        if for_operator:
            return for_operators_alone(spec, leaves, links)
        return from_leaves(spec, iter(leaves), links)  # It views the integers as their own dtypes.

    def decoded(self, q: QuantizedTensor) -> Tensor:
        """Dequantizes `q`, the weight or a shard, into what the unconverted layer would hold.

        Any rotation, and any split into a transposed convolution's groups, is undone.
        """
        entry = self.entry
        if entry.rotate is not None:
            # The rotation is its own inverse. It is applied in float32 or wider.
            rotated = q.dequantize(torch.promote_types(q.dtype, torch.float32))
            return hadamard(rotated, entry.rotate, entry.in_axis).to(q.dtype).contiguous()
        values = q.dequantize()
        if entry.held_groups > 1:  # A transposed convolution's groups are held as a first axis.
            values = values.flatten(0, 1)
        return values.contiguous(memory_format=getattr(torch, self.memory_format))

    def held_tensors(self, q: QuantizedTensor) -> dict[str, Tensor]:
        """Returns the codes and scales of `q` as the layer stores them, by their attribute names.

        They are contiguous integers, with their axes in `order`. It is the inverse of `quantized`.
        """
        assert self.names is not None
        is_swizzled = self.names.scale.endswith(SWIZZLED)
        # Each matrix gets its scales swizzled on its own, or with None, they are unswizzled.
        tile_batch_dims = q.ndim - 2 if is_swizzled else None
        q = with_scale_tiles(q, tile_batch_dims)
        held = {}
        # A field of `q`, such as "scale", and the layer's name for it, or None if it has none.
        for part_name, name in self.names._asdict().items():
            if name is None:
                continue
            bits = as_integers(getattr(q, part_name).detach())
            if part_name == "scale" and is_swizzled:
                bits = _split_into_bands(bits, weight_rows=q.shape[self.order[-2]])
            elif bits.dim() == len(self.order):  # Unlike a global scale, it has the weight's axes.
                bits = bits.permute(self.order)
            held[name] = bits.contiguous()
        return held


def order_for(entry: LayerPlan, q: QuantizedTensor) -> tuple[int, ...]:
    """Returns the order of axes in which kernels read the weight.

    Codes of under 8 bits keep the axis that they are packed along. Wider ones can be permuted, so
    they get the order of the plan's axis, even if `q` was loaded with another.
    """
    is_packed = format_of(q.scheme.element).bits < 8
    axis = q.axis if is_packed else normalize_axis(entry.axis(q.scheme), q.ndim, q.scheme)
    return tuple(layout_of(q.shape, q.scheme, axis).order)


def stored_weights(layer: nn.Module) -> dict[str, StoredWeight]:
    """Returns the record of each converted weight, by its name. An ordinary layer has none."""
    return vars(layer).get(WEIGHTS, {})


def layer_plans_of(layer: nn.Module) -> dict[str, LayerPlan]:
    """Returns the plan by which each of the layer's weights was converted, by the weight's name."""
    return {name: stored.entry for name, stored in stored_weights(layer).items()}


def stored_names(layer: nn.Module) -> list[str]:
    """Returns the names of the tensors that converting has added to the layer."""
    return [name for stored in stored_weights(layer).values() for name in stored.tensor_names]


def held(layer: nn.Module, weight: str) -> nn.Parameter | StoredWeight | None:
    """Returns the record of a quantized weight, and the Parameter of any other.

    It is None if the layer has no Parameter of that name, as when a parametrization computes it.
    """
    stored = stored_weights(layer).get(weight)
    if stored is not None and stored.entry.is_quantized:
        return stored
    return parameters_of(layer).get(weight)


def tie_id_of(weight: Tensor | StoredWeight | None) -> int:
    """Returns a number that is the same for weights that are tied."""
    return id(weight.tie if isinstance(weight, StoredWeight) else weight)


def ordinary_dtype(layer: nn.Module, name: str) -> torch.dtype:
    """Returns the dtype that one of the layer's tensors would have, were it not converted.

    For a converted weight, it is read from the empty tensor that the record's `dtype_name` names.
    Casting a weight to a plain dtype casts the layer's other floating parameters too, such as its
    bias, so theirs is read from that weight's empty tensor. Any other tensor has its own dtype.
    """
    weights = stored_weights(layer)
    parameter = parameters_of(layer).get(name)
    is_floating_parameter = parameter is not None and parameter.is_floating_point()
    stored = weights.get(name)
    if stored is None and is_floating_parameter:
        cast_weights = [each for each in weights.values() if not each.entry.is_quantized]
        stored = cast_weights[0] if cast_weights else None
    holder_name = name if stored is None else stored.dtype_name
    return getattr(layer, holder_name).dtype


def is_trainable(weight: Tensor | StoredWeight) -> bool:
    return weight.trainable if isinstance(weight, StoredWeight) else weight.requires_grad
