"""The lines of a plan: one for each weight, and one for each functional operator."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from dtype_bridge.dtypes.registry import is_text, named
from dtype_bridge.models.layers.kinds import Kind
from dtype_bridge.plumbing.module_names import joined
from dtype_bridge.tensors.layout import Axis, layout_of, normalize_axis
from dtype_bridge.tensors.schemes import PRESETS, Scheme, as_scheme, can_be_static
from dtype_bridge.tensors.storage import format_of, high_precision_dtype, is_low_precision

Target = Scheme | torch.dtype
Range = tuple[float, float]
SKIPPED = "skipped"
_FLOAT32_BYTES = 4
_BLOCK_SCALED = PRESETS["mxfp8"], PRESETS["mxfp4"], PRESETS["nvfp4"]


def as_target(target: object) -> Target:
    """Returns the scheme, or the plain floating dtype, that the argument names.

    "int4_group" and "int8" give a Scheme, and "bfloat16" gives torch.bfloat16.
    """
    # `named` looks up number formats. A string that it does not know can only name a scheme.
    is_schemes_name = isinstance(target, str) and is_text(target) and named(target) is None
    if isinstance(target, Scheme) or is_schemes_name:
        return as_scheme(target)
    if is_low_precision(format_of(target)):  # A format of 8 bits or fewer needs scales.
        return as_scheme(target)
    return high_precision_dtype(target, "A plain dtype")


def target_name(target: Target) -> str:
    return str(target) if isinstance(target, Scheme) else format_of(target).name


def _scale_bytes(scheme: Scheme, count: int, tensors: int = 1) -> int:
    """Returns the bytes of `count` scales and zero points, and of the tensors' global scales."""
    total = count * (format_of(scheme.scale).bits // 8)
    if scheme.zero_point:
        total += count  # One byte each.
    if scheme.global_scale:
        total += tensors * _FLOAT32_BYTES
    return total


def grouped_shape(shape: tuple[int, ...], groups: int) -> tuple[int, ...]:
    """Returns the shape with its first axis split into groups, unless there is only one."""
    return shape if groups == 1 else (groups, shape[0] // groups, *shape[1:])


@dataclass(frozen=True, kw_only=True)
class ConvolutionCall:
    """The largest input that a convolution was given, and its geometry."""

    input_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None = None  # None unless it is transposed.


@dataclass(frozen=True, kw_only=True)
class LayerPlan:
    """What becomes of one weight."""

    scheme: Target | None = None  # None leaves the layer as it is.
    activations: Scheme | None = None
    compute: torch.dtype | None = None
    scale_rule: str | None = None
    rotate: int | None = None  # The size of the Hadamard transform of its input and its weight.
    group: str | None = None  # The layers of a group share their tensor-level scale.
    reason: str = ""  # Why it is left as it is, if it is.

    # What calibration found. An empty range means that it never reached the layer.
    input_range: Range | tuple[()] | None = None
    norm: str | None = None  # The batch norm and the relu that follow the layer, which only a
    relu: str | None = None  # compiled or exported graph fuses with it.
    fuse: bool = True  # Whether such a graph may.
    sqnr: float | None = None
    convolution: ConvolutionCall | None = None

    # What the layer is.
    module: str  # Its dotted name.
    weight: str  # The module's attribute, such as "weight" or "down_proj".
    type: str  # The name of the module's class.
    shape: tuple[int, ...]
    dtype: torch.dtype
    out_axes: tuple[int, ...]  # The weight's axes of output features,
    in_axis: int  # and its axis of input features.
    batch_dims: int = 0  # 1 for a stack of experts.
    transposed_groups: int = 1  # Those of a transposed convolution.
    tied_to: str | None = None  # The first layer that holds the same weight.
    bias_values: int = 0
    bias_bytes: int = 0
    held_bytes: int = 0  # Before conversion.

    @property
    def tensor_name(self) -> str:
        """The weight's name in a state dict of the unconverted model."""
        return joined(self.module, self.weight)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.scheme, Scheme)

    @property
    def is_skipped(self) -> bool:
        return self.reason == SKIPPED

    @property
    def is_static(self) -> bool:
        """Whether the input's scale comes from calibration, and is not computed at each call."""
        return can_be_static(self.activations) and self.input_range is not None

    @property
    def takes_rotation(self) -> bool:
        """Whether it is a quantized matrix whose input features are a multiple of `rotate`."""
        is_matrix = self.is_quantized and len(self.shape) == 2
        return is_matrix and self.shape[self.in_axis] % (self.rotate or 1) == 0

    @property
    def is_swizzled(self) -> bool:
        """Whether the layer holds its scales in the tiles that block-scaled tensor cores read."""
        is_matrix = len(self.shape) - self.batch_dims == 2
        return is_matrix and self.scheme == self.activations and self.scheme in _BLOCK_SCALED

    @property
    def held_groups(self) -> int:
        """The number of groups on the first axis of the held weight, or 1 if it has no such axis.

        Only a grouped transposed convolution with a `_row` scheme has one, since an output channel
        reads only its group's inputs. With 2 groups, its [8, 3, 5, 5] is held as [2, 4, 3, 5, 5].
        """
        # A block size of -1 stands for a whole row.
        has_row_scales = isinstance(self.scheme, Scheme) and self.scheme.block == (-1,)
        return self.transposed_groups if has_row_scales else 1

    @property
    def held_shape(self) -> tuple[int, ...]:
        """The shape in which the weight is quantized: `shape`, with any `held_groups` split off."""
        return grouped_shape(self.shape, self.held_groups)

    def axis(self, scheme: Scheme) -> Axis:
        """Returns the axis, or axes, along which the weight is quantized in its `held_shape`."""
        if self.held_groups > 1:  # The weight is [groups, inputs, outputs, *taps].
            return Kind(out_axes=(0, 2), in_axis=1).axis(scheme, len(self.shape) + 1)
        return Kind(self.out_axes, self.in_axis).axis(scheme, len(self.shape))

    def _input_scale_bytes(self) -> int:
        """Returns the bytes of the input's static scale and zero point, or 0 if it has none."""
        if self.activations is None or not self.is_static:
            return 0
        if not self.input_range:  # Calibration never reached the layer.
            return 0
        if self.activations.global_scale:  # The blocks' scales are computed at each call.
            return _FLOAT32_BYTES
        return _scale_bytes(self.activations, count=1)

    def _quantized_weight_bytes(self, scheme: Scheme) -> int:
        """Returns the bytes of the weight's codes, scales and zero points."""
        axis = normalize_axis(self.axis(scheme), len(self.held_shape), scheme)
        layout = layout_of(self.held_shape, scheme, axis, self.batch_dims)
        code_bytes = math.prod(layout.data)  # That is the shape of the packed codes, in bytes.
        scale_count = math.prod(layout.scale_shape(self.is_swizzled))
        matrix_count = math.prod(self.shape[: self.batch_dims])  # 1, unless it is a stack.
        return code_bytes + _scale_bytes(scheme, scale_count, matrix_count)

    @property
    def nbytes(self) -> int:
        """The layer's bytes once converted. A tied weight counts for the first of its layers."""
        if self.scheme is None:
            return self.held_bytes
        total = self._input_scale_bytes()
        if isinstance(self.scheme, Scheme):
            weight_bytes = self._quantized_weight_bytes(self.scheme)
            total += self.bias_bytes
        else:  # A plain dtype casts the bias too.
            weight_bytes = math.prod(self.shape) * self.scheme.itemsize
            total += self.bias_values * self.scheme.itemsize
        if self.tied_to is None:
            total += weight_bytes
        return total


@dataclass(frozen=True, kw_only=True)
class OperatorPlan:
    """What becomes of one functional call, such as `block:add#0`, the block's first add."""

    activations: Scheme | None = None  # None leaves the operator as it is.
    scheme: Scheme | None = None  # For its weight, if it takes one.
    reason: str = ""
    input_ranges: tuple[Range, ...] = ()
    relu: str | None = None
    sqnr: float | None = None

    @property
    def has_constant_input(self) -> bool:
        """Whether an input held one value throughout, as a mask does until there is padding."""
        return any([low == high for low, high in self.input_ranges])

    @property
    def nbytes(self) -> int:
        """The bytes of a scale and a zero point for each input, if the inputs are quantized."""
        return 0 if self.activations is None else 2 * _FLOAT32_BYTES * len(self.input_ranges)


@dataclass(frozen=True, kw_only=True)
class CachePlan:
    """The FP8 KV cache of one attention layer, with the largest magnitudes that calibration saw."""

    key_amax: float | None = None
    value_amax: float | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of its two scales, one for the keys and one for the values."""
        return 2 * _FLOAT32_BYTES


def operator_name(module: str, kind: str, index: int) -> str:
    """Returns a name such as "block:add#0", for the first add that the module "block" calls."""
    return f"{module}:{kind}#{index}"


def caller_and_kind(name: str) -> tuple[str, str]:
    """Returns an operator's calling module and its kind: ("block", "add") for "block:add#0"."""
    module, _, call = name.rpartition(":")
    return module, call.partition("#")[0]


def by_module(layers: Mapping[str, LayerPlan]) -> dict[str, list[str]]:
    """Returns the names of each module's weights."""
    names = defaultdict(list)
    for name, entry in layers.items():
        names[entry.module].append(name)
    return dict(names)
