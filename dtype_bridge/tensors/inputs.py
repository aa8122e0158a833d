"""Quantizes a layer's input: laid out for the product, and with no copy of a static scale.

A traced graph gets one operator that writes to no argument, so that layers can share it.

A static scale was fixed by calibration, and a dynamic one is computed from each input. The leaves
of a quantized input are its plain tensors: codes, scales, and then any global scale or zero points.
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.torch import constant_for_compiler, specialized
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import Links, image_formats
from dtype_bridge.tensors.gradients import proxy_for
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.kernels.job import Buffers
from dtype_bridge.tensors.layout import Axis, as_axis, axes_of, normalize_axis
from dtype_bridge.tensors.leaves import for_operators_alone, from_leaves
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.row_buckets import bucket
from dtype_bridge.tensors.scaling import request_for
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import QuantizedSpec, scheme_from_numbers, scheme_to_numbers
from dtype_bridge.tensors.storage import ceil_div, check_tensor, memory_order
from dtype_bridge.tensors.swizzle import TILE_ROWS

_SCALE_LEAF = 1  # The scales follow the codes.


class InputFormat(NamedTuple):
    """How an input is quantized."""

    scheme: Scheme
    axis: Axis
    swizzled: bool  # If so, all leading axes count as rows.


def static_count(scheme: Scheme) -> int:
    """Returns how many tensors a static input has: its one scale, and any zero point."""
    return 2 if scheme.zero_point else 1


def check_static_scale(scale: Tensor) -> None:
    """Refuses a scale that is zero, negative or infinite.

    Only a real CPU tensor is checked, since reading one from a GPU would force a sync.
    """
    if scale.is_cpu and backends.is_eager(scale):
        value = scale.item()
        if value <= 0 or value == math.inf:
            raise ArgumentError(f"A static scale must be positive and finite, not {value}.")


class InputQuantizer:
    """Quantizes inputs of one shape, dtype and order in memory.

    An input's leaves are its codes, its scales, and then any global scale or zero points. A static
    input's one scale, and any zero point, are given and come last. This computes the others.
    """

    def __init__(
        self,
        shape: torch.Size,
        dtype: torch.dtype,
        memory: tuple[int, ...] | None,
        how: InputFormat,
        is_static: bool,
    ) -> None:
        """Works out the kernel's job and the shapes of its outputs.

        `memory` lists the axes from the largest stride to the smallest, or is None if contiguous.

        With `is_static`, each call will be given the tensor-level scale and any zero point.
        """
        swizzle = "rows" if how.swizzled else False  # "rows" tiles all leading axes as one matrix.
        # The request holds the layout, job and output shapes of a call with dynamic scales.
        self.request = request_for(
            shape,
            dtype,
            memory,
            how.scheme,
            how.axis,
            scale_rule=None,
            swizzle=swizzle,
            batch_dims=0,
            stochastic=False,
        )
        self.scheme = how.scheme
        # Whether the kernel computes the `scale` leaf. In a scheme with blocks or two levels, only
        # the global scale can be static, so it does even then.
        self.finds_scales = bool(how.scheme.block) or how.scheme.global_scale or not is_static
        self.job = self.request.job
        if is_static:
            # Under the rule "given", the kernel reads the scales instead of computing them.
            rule = self.job.rule if self.finds_scales else "given"
            self.job = self.job._replace(rule=rule, find_global=False)
        # Whether the outputs are stored row after row, so that padding rows can be appended.
        # `is_plain` says that the kernels keep the input's order of axes.
        self.can_append_rows = how.axis == -1 and self.request.layout.is_plain
        self.is_empty = math.prod(shape) == 0
        self.outputs = self._output_types()

    def _output_types(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Returns the shape and dtype of each leaf that is not static.

        The order is codes, scales, and then zero points or the global scale. All that are not
        float32 are allocated as uint8.
        """
        outputs = [(tuple(self.request.data_shape), torch.uint8)]
        if self.finds_scales:
            scale_shape = tuple(self.request.scale_shape)
            is_float32 = self.request.scale_dtype == torch.float32
            outputs.append((scale_shape, torch.float32 if is_float32 else torch.uint8))
            if self.scheme.zero_point:
                outputs.append((scale_shape, torch.uint8))
        if self.job.find_global:  # The kernel computes a global scale.
            outputs.append(((), torch.float32))
        return outputs

    def _allocate_with_spare_rows(self, x: Tensor) -> list[Tensor]:
        """Returns an empty tensor for each of `self.outputs`, with unused memory after its end.

        GPU kernels are built for certain numbers of rows, so 100 rows are later padded to 128. With
        the memory for those rows allocated here, that padding needs no copy.
        """
        rows = math.prod(x.shape[:-1])
        padded_rows = bucket(rows)
        leaves = []
        for index, (shape, dtype) in enumerate(self.outputs):
            numel = padded_numel = math.prod(shape)
            if self.job.swizzled and index == _SCALE_LEAF:
                # Swizzled scales grow by whole bands. A band is the tiles of TILE_ROWS rows.
                band_bytes = numel // ceil_div(rows, TILE_ROWS)
                padded_numel = band_bytes * ceil_div(padded_rows, TILE_ROWS)
            elif shape:  # A scalar does not grow with the rows.
                padded_numel = ceil_div(numel * padded_rows, rows)
            if padded_numel > numel:
                leaves.append(x.new_empty(padded_numel, dtype=dtype)[:numel].view(shape))
            else:
                leaves.append(x.new_empty(shape, dtype=dtype))
        return leaves

    def _in_input_order(self, leaves: list[Tensor]) -> list[Tensor]:
        """Returns the kernels' outputs with their axes in the order of the input's."""
        layout = self.request.layout
        if layout.is_plain:  # The kernels kept that order.
            return leaves
        # The codes come first. Swizzled scales stay as they are, since tiles have no such axes.
        data, *scales = leaves
        if not self.job.swizzled:
            scales = [layout.from_kernel(scale) for scale in scales]
        return [layout.from_kernel(data), *scales]

    def blank(self, x: Tensor) -> list[Tensor]:
        """Returns uninitialized codes and scales, laid out as quantizing `x` would return them."""
        return self._in_input_order(
            [x.new_empty(size, dtype=dtype) for size, dtype in self.outputs]
        )

    def found(self, x: Tensor, static: Sequence[Tensor]) -> list[Tensor]:
        """Quantizes `x`, and returns its codes and then whichever scales were computed.

        `static` is the calibrated scale and any zero point, or is empty for dynamic scales. These
        are read, and are not part of the result. Every call of a layer runs this.
        """
        if self.is_empty:  # No kernel runs, so the scales are set to 1 here.
            return [each.fill_(1) for each in self.blank(x)]
        # On a GPU, the outputs get spare memory for the rows that a product will pad them with.
        if x.is_cpu or not self.can_append_rows:
            computed = [x.new_empty(size, dtype=dtype) for size, dtype in self.outputs]
        else:
            computed = self._allocate_with_spare_rows(x)
        all_leaves = computed
        if static:
            scale = static[0].view(torch.float32)  # A layer may hold it as an integer's bits.
            check_static_scale(scale)
            all_leaves = [*computed, scale, *static[1:]]
        # The kernel takes a contiguous input with the quantized axes last, and fills `computed`.
        values = self.request.layout.to_kernel(x)
        # A hot path, so the leaves go by position: codes, scales, and then one of these two.
        zero_point = all_leaves[2] if self.scheme.zero_point else None
        global_scale = all_leaves[2] if self.scheme.global_scale else None
        backends.quantize(
            Buffers(values, all_leaves[0], all_leaves[1], zero_point, global_scale), self.job
        )
        return self._in_input_order(computed)


_cached_quantizer = functools.lru_cache(maxsize=4096)(InputQuantizer)


def quantizer_for(x: Tensor, how: InputFormat, is_static: bool) -> InputQuantizer:
    """Returns the quantizer for inputs like `x`, from a cache unless `x` is being traced."""
    memory = None if x.is_contiguous() else tuple(memory_order(x))
    make = _cached_quantizer if backends.is_eager(x) else InputQuantizer
    return make(x.shape, x.dtype, memory, how, is_static)


@constant_for_compiler
def _as_text(scheme: tuple[int, ...], axes: tuple[int, ...], swizzled: bool) -> str:
    """Returns an InputFormat as JSON, for the operator. `scheme` is from `scheme_to_numbers`."""
    return json.dumps([scheme, axes, swizzled])


@functools.lru_cache(maxsize=256)
def format_from_text(text: str) -> InputFormat:
    """Reads what `_as_text` wrote. Saved programs hold this text, so it must stay readable."""
    scheme, axes, swizzled = json.loads(text)
    return InputFormat(scheme_from_numbers(iter(scheme)), as_axis(axes), swizzled)


def _run(x: Tensor, static: list[Tensor], text: str) -> list[Tensor]:
    """Implements the operator: returns the codes of `x`, and the scales that are not static.

    `text` is an InputFormat as JSON. If fused layers share the result, `static` lists the tensors
    of each in turn, as in [scale_a, zero_point_a, scale_b, zero_point_b]. The first layer's are
    used, and on the CPU it raises if the others differ.
    """
    how = format_from_text(text)
    per_layer = static_count(how.scheme)
    serves_several_layers = len(static) > per_layer
    if serves_several_layers and x.is_cpu:  # On a GPU, reading the scales would force a sync.
        static_values = [each.item() for each in static]
        # This compares each layer's values with the next layer's.
        layers_agree = static_values[per_layer:] == static_values[:-per_layer]
        if not layers_agree:
            raise ArgumentError(
                "These layers were fused to share a quantized input, and their static scales have "
                "since come to differ. Fuse the model again, or call torch.compiler.reset()."
            )
    return quantizer_for(x, how, is_static=bool(static)).found(x, static[:per_layer])


def _fake(x: Tensor, static: list[Tensor], text: str) -> list[Tensor]:
    """Returns the operator's outputs uninitialized, for tracing."""
    return quantizer_for(x, format_from_text(text), bool(static)).blank(x)


OPERATOR = backends.define(
    "quantize_input(Tensor x, Tensor[] static, str how) -> Tensor[]", _run, _fake
)


def quantized_input(
    x: Tensor, how: InputFormat, static: Sequence[Tensor], for_operator: bool = False
) -> QuantizedTensor:
    """Returns `x` quantized as `how` says, with dynamic or static scales.

    `static` is the calibrated scale, as float32 or its bits, and any zero point. It is empty for
    dynamic scales.

    Pass `for_operator` while tracing, if the result goes straight to another of our operators. The
    graph then gets one `quantize_input` node, and the result's codes stay uint8.
    """
    check_tensor(x, "x")
    axis = normalize_axis(how.axis, x.dim(), how.scheme)
    spec = QuantizedSpec(how.scheme, x.shape, axis, x.dtype, how.swizzled)
    # The proxy carries the gradient back to x, or is None if x needs none. The result holds it in
    # its `links`.
    proxy = proxy_for(x)
    links = None if proxy is None else Links(proxy)
    if x.dim() > 2 and (how.axis != -1 or not x.is_contiguous()):
        # Whether x is channels-last is noted, so that a convolution's result can be so too.
        links = Links(proxy, source_formats=image_formats(x))
    values = x.detach() if x.requires_grad or proxy is not None else x
    static = [each if each.device == x.device else each.to(x.device) for each in static]
    # Without `for_operator`, the quantizer is called directly. `found` returns the codes and the
    # scales that it computed, and the static ones complete the leaves.
    if not for_operator:
        quantizer = quantizer_for(values, how, is_static=len(static) > 0)
        # torch negates some views lazily, by a flag that the kernels would not see.
        computed_leaves = quantizer.found(values.resolve_neg(), static)
        return from_leaves(spec, iter([*computed_leaves, *static]), links)
    # The operator takes the format as constant text, so no number in it may stay symbolic.
    numbers = specialized(scheme_to_numbers(how.scheme))
    text = _as_text(numbers, specialized(axes_of(how.axis)), how.swizzled)
    return for_operators_alone(spec, [*OPERATOR(values, static, text), *static], links)
