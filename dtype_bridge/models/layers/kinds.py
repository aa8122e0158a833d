"""The kinds of layer: where each keeps its weight, and which operator it runs."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import (
    COMPUTING_METHODS,
    children_of,
    output_padding_of,
    padding_of,
    parameters_of,
)
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.functional import conv, conv_transpose, linear, matmul
from dtype_bridge.graphs.runtime.dispatch import Result
from dtype_bridge.models.subclasses import original_class
from dtype_bridge.tensors.layout import Axis
from dtype_bridge.tensors.schemes import Scheme

Convolution = (
    nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
)
# The input as the operator takes it, and that operator with the layer's options filled in.
Bound = tuple[Tensor, Callable[..., Result]]
Bind = Callable[..., Bound]  # It takes a layer and the arguments of its forward.


class Kind(NamedTuple):
    """Where a kind of layer keeps its weights, what their axes are, and how it is run."""

    out_axes: tuple[int, ...]
    in_axis: int
    bind: Bind | None = None
    weights: tuple[str, ...] = ("weight",)
    batch_dims: int = 0  # 1 for a stack of experts, each with a tensor-level scale of its own.

    @property
    def takes_inputs(self) -> bool:
        """Whether we run its products ourselves, and so can quantize their inputs."""
        return self.bind is not None or self.batch_dims > 0

    def axis(self, scheme: Scheme, rank: int) -> Axis:
        """Returns the axis, or axes, along which a weight of this rank is quantized.

        For a convolution's [outputs, inputs, H, W], that is 1 for blocks, (1, 2, 3) for one scale
        per row, and (0, 1) for tiles.
        """
        out_axes = [axis % rank for axis in self.out_axes]
        if scheme.block == (-1,):  # One scale for each row.
            return tuple([axis for axis in range(rank) if axis not in out_axes])
        if len(scheme.block) == 2:  # One for each tile of outputs by inputs.
            return out_axes[-1], self.in_axis
        return self.in_axis


def _linear(layer: nn.Module, x: Tensor) -> Bound:
    """Returns the input and the operator of an nn.Linear, which has no options to fill in."""
    return x, linear


def _matmul(layer: nn.Module, x: Tensor) -> Bound:
    """Returns the input and the operator of a Conv1D, whose weight is [inputs, outputs]."""
    return x, matmul


def _conv(layer: Convolution, x: Tensor) -> Bound:
    """Returns the input, padded if the padding is not zeros, and the layer's convolution."""
    padding: str | int | tuple[int, ...] = layer.padding
    if layer.padding_mode != "zeros":
        x = functional.pad(x, padding_of(layer), layer.padding_mode)
        padding = 0
    return x, functools.partial(
        conv, stride=layer.stride, padding=padding, dilation=layer.dilation, groups=layer.groups
    )


def _conv_transpose(layer: Convolution, x: Tensor, output_size: list[int] | None = None) -> Bound:
    """Returns the input, and the layer's transposed convolution."""
    return x, functools.partial(
        conv_transpose,
        stride=layer.stride,
        padding=typing.cast(tuple[int, ...], layer.padding),  # These layers take no string.
        groups=layer.groups,
        output_padding=output_padding_of(layer, x, output_size),
        dilation=layer.dilation,
    )


LINEAR = Kind(out_axes=(0,), in_axis=1, bind=_linear)
TRANSPOSED_LINEAR = Kind(out_axes=(1,), in_axis=0, bind=_matmul)  # As in GPT-2.
CONV = Kind(out_axes=(0,), in_axis=1, bind=_conv)
CONV_TRANSPOSE = Kind(out_axes=(1,), in_axis=0, bind=_conv_transpose)
EMBEDDING = Kind(out_axes=(0,), in_axis=1)
EXPERTS = Kind(out_axes=(0, 1), in_axis=2, weights=("gate_up_proj", "down_proj"), batch_dims=1)
TRANSPOSED_EXPERTS = EXPERTS._replace(out_axes=(0, 2), in_axis=1)

# Another library's class goes by its name, so that the library need not be imported.
_KINDS: dict[type | str, Kind] = {
    nn.Linear: LINEAR,
    nn.Embedding: EMBEDDING,
    **dict.fromkeys([nn.Conv1d, nn.Conv2d, nn.Conv3d], CONV),
    **dict.fromkeys([nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d], CONV_TRANSPOSE),
    hf.CONV1D_CLASS: TRANSPOSED_LINEAR,
    hf.LLAMA4_EXPERTS_CLASS: TRANSPOSED_EXPERTS,
}


def _kind_of_exact_class(cls: type) -> Kind | None:
    """Returns the kind that `_KINDS` has for this very class, or None. Its bases do not count."""
    return _KINDS.get(cls) or _KINDS.get(f"{cls.__module__}.{cls.__qualname__}")


def _nearest_class_with_kind(cls: type) -> type | None:
    """Returns the class, or its nearest base, that is in `_KINDS`, or None if none is."""
    return next((base for base in cls.__mro__ if _kind_of_exact_class(base)), None)


def listed_kind(cls: type) -> Kind | None:
    """Returns the kind of the class, or of its nearest base that has one."""
    base = _nearest_class_with_kind(cls)
    return None if base is None else _kind_of_exact_class(base)


def kind_of(layer: nn.Module) -> Kind | None:
    """Returns the layer's kind, or None if it is no layer that can be converted."""
    # The class, or a base of it, may be in `_KINDS`. If not, it can only be a module of experts.
    kind = listed_kind(type(layer))
    if kind is not None:
        return kind
    # transformers marks the experts of every family but Llama 4 with the same attributes.
    attributes = vars(layer)
    if not attributes.keys() >= hf.EXPERT_FLAGS:
        return None
    kind = TRANSPOSED_EXPERTS if attributes["is_transposed"] else EXPERTS
    if not attributes["has_gate"]:
        kind = kind._replace(weights=("up_proj", "down_proj"))
    # Each weight has to exist: as a Parameter or, once quantized, as a property of the class.
    has_weights = [
        name in parameters_of(layer) or hasattr(type(layer), name) for name in kind.weights
    ]
    return kind if all(has_weights) else None


# Latent attention has none of these. Servers cache its latent vector, and not keys and values.
_KEY_PROJECTIONS = {"k_proj", "qkv_proj", "c_attn", "query_key_value", "Wqkv"}


def has_cache(module: nn.Module) -> bool:
    """Whether it is a self-attention of transformers' that puts its keys and values in a cache."""
    projects_keys = not _KEY_PROJECTIONS.isdisjoint(children_of(module))
    is_attention = projects_keys and type(module).__name__.endswith("Attention")
    config = getattr(module, "config", None)
    is_in_encoder_decoder = getattr(config, "is_encoder_decoder", False)
    if not is_attention or is_in_encoder_decoder:
        return False
    cache_keyword, _ = hf.cache_argument(type(module))
    return bool(cache_keyword)  # It is "" if the forward takes no cache.


def class_name(layer: nn.Module) -> str:
    """Returns the name that the layer's class had before any conversion."""
    return original_class(layer).__name__


def is_known_class(cls: type[nn.Module]) -> bool:
    """Whether we know what the class computes, so that our operators may stand in for it."""
    kind = listed_kind(cls)
    if kind is None:
        # Only experts are left, which count if they run transformers' own forward.
        return hf.has_stock_experts_forward(cls)
    # A kind from `register_layer` has no operator of ours. Nor has the embedding, which we do know.
    is_registered_by_user = kind is not EMBEDDING and not kind.takes_inputs
    if is_registered_by_user:
        return False
    # A subclass counts only if it overrides none of the methods that compute, such as `forward`.
    base = _nearest_class_with_kind(cls)
    return all(getattr(cls, name, None) is getattr(base, name, None) for name in COMPUTING_METHODS)


def register_layer(
    cls: type[nn.Module],
    weight: str | Sequence[str] = "weight",
    *,
    out_axis: int | Sequence[int] = 0,
    in_axis: int = -1,
) -> None:
    """Lets `plan` and `convert` quantize this class's weight, or weights.

    The class's own forward runs, and gets the dequantized values when it reads the weight. Blocks
    run along `in_axis`. A `_row` scheme has one scale for each index of `out_axis`.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ArgumentError(f"register_layer takes a subclass of nn.Module, not {cls!r}.")
    weights = tuple(weight) if isinstance(weight, list | tuple) else (weight,)
    out_axes = tuple(out_axis) if isinstance(out_axis, Sequence) else (out_axis,)
    if not weights or not all(isinstance(name, str) and name.isidentifier() for name in weights):
        raise ArgumentError(f"weight names one parameter or several, not {weight!r}.")
    are_integers = all(type(axis) is int for axis in (*out_axes, in_axis))
    if not out_axes or not are_integers or in_axis in out_axes:
        raise ArgumentError(f"out_axis={out_axis!r} and in_axis={in_axis!r} must be distinct axes.")
    _KINDS[cls] = Kind(out_axes=out_axes, in_axis=in_axis, weights=weights)
