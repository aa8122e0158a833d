"""QuantizedSpec: all that describes a QuantizedTensor besides its codes and scales.

Pytrees, caches and layers hold the spec itself. Pickles and torch's operators, which take only
plain values, hold the two stored forms below.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dtype_bridge.dtypes.formats import FORMATS
from dtype_bridge.tensors.layout import Axis, as_axis, axes_of
from dtype_bridge.tensors.schemes import Scheme, to_fields
from dtype_bridge.tensors.storage import TORCH_DTYPES, format_of

# Exported programs hold a format as its place in this list, so new formats go at its end.
_FORMAT_NAMES = list(FORMATS)


class QuantizedSpec(NamedTuple):
    scheme: Scheme
    shape: torch.Size
    axis: Axis
    dtype: torch.dtype  # Of the values that the tensor was made from.
    swizzled: bool = False


def spec_to_state(spec: QuantizedSpec) -> dict[str, Any]:
    """Returns the spec as a pickle holds it."""
    return spec._asdict() | {"scheme": to_fields(spec.scheme), "shape": tuple(spec.shape)}


def _format_number(dtype: object) -> int:
    """Returns the number that stands for this dtype in an exported program."""
    return _FORMAT_NAMES.index(format_of(dtype).name)


def _read_list(numbers: Iterator[int]) -> list[int]:
    """Reads a count, and then returns that many numbers."""
    count = next(numbers)
    return [next(numbers) for _ in range(count)]


def scheme_to_numbers(scheme: Scheme) -> list[int]:
    """Returns the scheme as integers, since operators and exported programs cannot hold a Scheme.

    They are [element, scale, has global scale, has zero point, count of block sizes, *block sizes].
    """
    formats = _format_number(scheme.element), _format_number(scheme.scale)
    flags = int(scheme.global_scale), int(scheme.zero_point)
    return [*formats, *flags, len(scheme.block), *scheme.block]


def scheme_from_numbers(numbers: Iterator[int]) -> Scheme:
    """Reads what `scheme_to_numbers` wrote, and leaves any later numbers in the iterator."""
    element_number, scale_number, has_global_scale, has_zero_point = (
        next(numbers) for _ in range(4)
    )
    block = tuple(_read_list(numbers))
    return _cached_scheme(
        element_number, block, scale_number, bool(has_global_scale), bool(has_zero_point)
    )


@functools.lru_cache(maxsize=256)
def _cached_scheme(
    element: int, block: tuple[int, ...], scale: int, global_scale: bool, zero_point: bool
) -> Scheme:
    """Returns a cached Scheme. `element` and `scale` are places in `_FORMAT_NAMES`."""
    return Scheme(_FORMAT_NAMES[element], block, _FORMAT_NAMES[scale], global_scale, zero_point)


def spec_to_numbers(spec: QuantizedSpec) -> list[int]:
    """Returns the spec as integers, since operators and exported programs cannot hold a spec.

    Of the shape it holds only the rank. The sizes may be symbolic, so the caller passes them
    separately.
    """
    axes = axes_of(spec.axis)
    rank = len(spec.shape)
    dtype_number = _format_number(spec.dtype)
    return [
        *scheme_to_numbers(spec.scheme),
        len(axes),
        *axes,
        rank,
        dtype_number,
        int(spec.swizzled),
    ]


def spec_from_numbers(numbers: Iterator[int], sizes: Iterator[int]) -> QuantizedSpec:
    """Reads what `spec_to_numbers` wrote, and takes the shape from `sizes`."""
    scheme = scheme_from_numbers(numbers)
    axis = as_axis(_read_list(numbers))
    rank, dtype_number, swizzled = (next(numbers) for _ in range(3))
    shape = torch.Size([next(sizes) for _ in range(rank)])
    return QuantizedSpec(
        scheme, shape, axis, TORCH_DTYPES[_FORMAT_NAMES[dtype_number]], bool(swizzled)
    )
