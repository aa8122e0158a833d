"""Tensors as CuTe tensors, for kernels in CUTLASS's Python DSL.

A static size or stride is compiled into the kernel, and a dynamic one may change from call to call.
A fake CuTe tensor has no memory and serves only to compile: its dynamic sizes are symbols. TVM-FFI
is the DSL's other calling convention, which reads its arguments through DLPack.

A `spec` has a tensor's type, shape and strides, counted in values, and a `record` is that type's
Format. A compact tensor has no gaps in memory.
"""

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.dtypes.formats import DataType, Format
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.dtypes.native import extension
from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.tensors.interop.tensor_spec import TensorSpec, as_operand, describe, has_memory
from dtype_bridge.tensors.storage import format_of, pack_size

# True for every size and stride, or some axes, or each axis with what its size is a multiple of.
Dynamic = bool | int | Iterable[int] | Mapping[int, int]
_SymbolicLayout = tuple[list[Any], list[Any]]  # Sizes and strides: integers or the DSL's symbols.
_DLPACK_BYTE = 1, 8, 1  # DLPack's code for unsigned integers, the bits, and the lanes.
_STRIDE_BITS = 64  # The width of a symbolic stride.
_WIDEST_LOAD = 16  # In bytes.


@functools.cache
def cute_module() -> ModuleType:
    """Returns `cutlass.cute`, which is imported at its first use."""
    return require("cutlass.cute", "nvidia-cutlass-dsl")


class _Export:
    """A tensor's memory, offered through DLPack under another type and layout."""

    def __init__(
        self, data: Tensor, dlpack_type: Sequence[int], shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        self._data = data
        self._labels = dlpack_type, shape, strides

    def __dlpack__(self, **unused: object) -> object:
        return extension.relabel(to_dlpack(self._data), *self._labels)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()


def _as_pairs(data: Tensor, shape: Sequence[int], strides: Sequence[int]) -> _Export:
    """Returns FP4 as TVM-FFI takes it: in pairs, which DLPack calls two lanes.

    `shape` and `strides` count single values. Raises ArgumentError if pairs cannot express them.
    """
    pair_axis = strides.index(1)
    if shape[pair_axis] % 2:
        raise ArgumentError(f"TVM-FFI takes FP4 in whole pairs, but the shape is {tuple(shape)}.")
    # Shape [4, 8] with strides [8, 1] becomes shape [4, 4] with strides [4, 1].
    pair_shape = [size // 2 if axis == pair_axis else size for axis, size in enumerate(shape)]
    pair_strides = [1 if axis == pair_axis else stride // 2 for axis, stride in enumerate(strides)]
    # The DSL doubles every axis that has unit stride, so no other axis may keep one.
    for axis, size in enumerate(shape):
        if axis != pair_axis and pair_strides[axis] == 1:
            if size > 1:
                raise ArgumentError("TVM-FFI cannot tell the axis of FP4 rows that hold one pair.")
            pair_strides[axis] = max(math.prod(pair_shape), 2)  # Size 1 allows any stride.
    # A DLPack type is (code, bits, lanes).
    type_code, bits, _ = library_type(DataType.FLOAT4_E2M1FN, "dlpack")
    return _Export(data, (type_code, bits, 2), pair_shape, pair_strides)


def _dlpack_export(
    data: Tensor, record: Format, shape: Sequence[int], strides: Sequence[int], for_tvm_ffi: bool
) -> _Export:
    """Returns the memory under a DLPack type that the DSL, or TVM-FFI, can read.

    Raises NoEquivalentError for TVM-FFI and a packed type other than FP4.
    """
    if record.bits <= 8 and not for_tvm_ffi:
        # The DSL reads few low-precision types from DLPack, so the export claims one byte for each
        # value, and the caller then sets the true element type. For packed codes that claims more
        # memory than there is, which is safe because nothing reads it as bytes.
        return _Export(data, _DLPACK_BYTE, shape, strides)
    if record.data_type == DataType.FLOAT4_E2M1FN:
        return _as_pairs(data, shape, strides)
    if record.bits < 8:
        raise NoEquivalentError(
            f"TVM-FFI has no packed {record.name}. Compile this kernel without --enable-tvm-ffi."
        )
    return _Export(data, library_type(record.data_type, "dlpack"), shape, strides)


def _requested_multiples(dynamic: Dynamic) -> Mapping[int, int]:
    """Returns a user's dynamic axes as {axis: multiple}, in which the multiple defaults to 1.

    `dynamic` is not a bool here. Raises ArgumentError unless it is an axis, several or a mapping.
    """
    if isinstance(dynamic, int):
        return {dynamic: 1}
    if isinstance(dynamic, Mapping):
        return dynamic
    if isinstance(dynamic, Iterable) and not isinstance(dynamic, str):
        return dict.fromkeys(dynamic, 1)
    raise ArgumentError(f"dynamic is True, some axes or a dict of them, not {dynamic!r}.")


def _divisibility_by_axis(dynamic: Dynamic, spec: TensorSpec, record: Format) -> dict[int, int]:
    """Returns {axis: the number that its size is always a multiple of} for the dynamic axes.

    For a matrix, -1 gives {1: 1}, and {0: 16} stays as it is. The multiple may be raised along an
    axis of packed codes. `dynamic` is not a bool here, and a wrong one raises ArgumentError.
    """
    rank = len(spec.shape)
    multiples = {}
    for axis, multiple in _requested_multiples(dynamic).items():
        if type(axis) is not int or not -rank <= axis < rank:
            raise ArgumentError(f"dynamic names {axis!r}, which is no axis of a {rank}-D tensor.")
        if type(multiple) is not int or multiple < 1 or spec.shape[axis] % multiple:
            raise ArgumentError(
                f"Axis {axis} has size {spec.shape[axis]}, no multiple of {multiple!r}."
            )
        is_packed_axis = record.bits < 8 and spec.strides[axis] == 1
        if is_packed_axis:
            # If this size fills whole bytes, so must later ones: an even FP4 size stays even.
            pack_multiple = math.gcd(pack_size(record.bits), spec.shape[axis])
            multiple = math.lcm(multiple, pack_multiple)
        multiples[axis % rank] = multiple
    return multiples


def _innermost_first(spec: TensorSpec, known_order: Sequence[int] | None) -> Sequence[int]:
    """Returns a tensor's axes from the smallest stride to the largest: [1, 0] if it is row-major.

    A caller's `known_order` is used in place of sorting. Raises ArgumentError if the tensor has
    gaps in memory when it is read in that order.
    """
    shape = spec.shape
    strides = spec.strides

    def distance_from_innermost(axis: int) -> tuple[int, bool, int]:
        # Axes of size 1 can tie with another in stride. They then count as inside the longer axis,
        # and among themselves the later one is the inner.
        return strides[axis], shape[axis] > 1, -axis

    order = known_order or sorted(range(len(shape)), key=distance_from_innermost)
    compact_stride = 1
    for axis in order:
        if shape[axis] > 1 and strides[axis] != compact_stride:
            raise ArgumentError(
                f"Single axes are dynamic only in a tensor with no gaps, but shape {shape} has "
                f"strides {strides}. Pass dynamic=True, or a contiguous() copy."
            )
        compact_stride *= max(shape[axis], 1)
    return order


def _unit_stride_axis(spec: TensorSpec) -> int | None:
    """Returns the longest axis that has unit stride, or the last of equally long ones.

    None means that no axis has unit stride.
    """
    unit_axes = [axis for axis, stride in enumerate(spec.strides) if stride == 1]
    return max(reversed(unit_axes), key=lambda axis: spec.shape[axis], default=None)


def _wholly_symbolic_layout(spec: TensorSpec) -> _SymbolicLayout:
    """Returns a symbol for every size, and for every stride but the unit one and those of 0."""
    symbol = cute_module().sym_int
    unit_axis = _unit_stride_axis(spec)
    shape = []
    strides = []
    for axis, stride in enumerate(spec.strides):
        shape.append(symbol())
        is_static = axis == unit_axis or stride == 0
        strides.append(stride if is_static else symbol(_STRIDE_BITS))
    return shape, strides


def _partly_symbolic_layout(
    spec: TensorSpec, multiples: Mapping[int, int], order: Sequence[int] | None
) -> _SymbolicLayout:
    """Returns the sizes and strides of a compact tensor in which some axes are dynamic.

    `multiples` maps each dynamic axis to what its size is a multiple of. Such a size is a symbol,
    and so is the stride of each axis outside it. For a row-major [8, 64] with {1: 16}, the shape
    is [8, ?] and the strides are [?, 1], where each ? is a multiple of 16.

    `order` lists the axes from the innermost, or is None to sort them by stride.
    """
    symbol = cute_module().sym_int
    shape: list[Any] = list(spec.shape)
    strides: list[Any] = list(spec.strides)
    next_stride = 1  # Once the stride is dynamic, this is what it is a multiple of.
    is_stride_dynamic = False
    for axis in _innermost_first(spec, order):
        if axis in multiples:
            shape[axis] = symbol(divisibility=multiples[axis])
        if axis not in multiples and spec.shape[axis] == 1:
            strides[axis] = 0  # As the DSL has it for a real tensor.
        elif is_stride_dynamic:
            strides[axis] = symbol(_STRIDE_BITS, divisibility=next_stride)
        else:
            strides[axis] = next_stride
        next_stride *= multiples.get(axis, spec.shape[axis])
        is_stride_dynamic |= axis in multiples
    return shape, strides


def _fake_layout(
    spec: TensorSpec, dynamic: Dynamic, record: Format, order: Sequence[int] | None
) -> _SymbolicLayout:
    """Returns the sizes and strides of a fake CuTe tensor, with symbols for those that may change.

    They are the ones that `dynamic` would mark in a real tensor. `order` lists the axes from the
    innermost, or is None to sort them by stride.
    """
    if dynamic is True:
        return _wholly_symbolic_layout(spec)
    multiples = {} if dynamic is False else _divisibility_by_axis(dynamic, spec, record)
    if multiples:
        return _partly_symbolic_layout(spec, multiples, order)
    return list(spec.shape), list(spec.strides)


def _mark_dynamic(
    tensor: Any, spec: TensorSpec, dynamic: Dynamic, record: Format, order: Sequence[int] | None
) -> None:
    """Tells the DSL which sizes and strides of a real CuTe tensor may change.

    `dynamic` is True for all but the unit stride, or names some axes. `order` lists the axes from
    the innermost, or is None to sort them by stride.
    """
    if dynamic is True:
        tensor.mark_layout_dynamic(_unit_stride_axis(spec))
        return
    for axis, multiple in _divisibility_by_axis(dynamic, spec, record).items():
        outermost_first = tuple(reversed(_innermost_first(spec, order)))
        tensor.mark_compact_shape_dynamic(axis, outermost_first, multiple)


def _with_concrete_sizes(spec: TensorSpec) -> TensorSpec:
    """Returns the spec with torch.compile's symbolic sizes fixed at those of the traced call."""
    shape = tuple(map(int, spec.shape))
    strides = tuple(map(int, spec.strides))
    return TensorSpec(spec.dtype, shape, strides, spec.alignment)


def from_spec(
    data: Tensor,
    spec: TensorSpec,
    align: int,
    dynamic: Dynamic,
    enable_tvm_ffi: bool,
    order: Sequence[int] | None = None,
) -> Any:
    """Returns a CuTe tensor that reads `data` as `spec` says, or a fake one if it has no memory.

    `order` lists the axes from the innermost, where axes of size 1 would hide it. `align` is the
    alignment, in bytes, that the kernel may assume.

    `dynamic` says which sizes may change from call to call, as for `cute_tensor`. With
    `enable_tvm_ffi`, the tensor is for a kernel that is called through TVM-FFI.
    """
    element = library_type(spec.dtype, "cutlass")
    record = format_of(spec.dtype)
    runtime = cute_module().runtime
    if not spec.shape:  # A scalar goes as a vector, with a size and a stride of 1.
        spec = TensorSpec(spec.dtype, shape=(1,), strides=(1,), alignment=spec.alignment)
    if not has_memory(data):
        shape, strides = _fake_layout(_with_concrete_sizes(spec), dynamic, record, order)
        return runtime.make_fake_tensor(element, tuple(shape), tuple(strides), assumed_align=align)
    # This variable also turns TVM-FFI on in the DSL, which changes how small types are exported.
    if record.bits <= 8 and not enable_tvm_ffi:
        enable_tvm_ffi = os.environ.get("CUTE_DSL_ENABLE_TVM_FFI", "0") not in ("", "0")
    export = _dlpack_export(data, record, spec.shape, spec.strides, enable_tvm_ffi)
    tensor = runtime.from_dlpack(export, align, enable_tvm_ffi=enable_tvm_ffi)
    tensor.element_type = element  # The export may have called it bytes.
    if dynamic is not False:
        _mark_dynamic(tensor, spec, dynamic, record, order)
    return tensor


def cute_tensor(
    tensor: object,
    *,
    assumed_align: int | None = None,
    dynamic: Dynamic = False,
    enable_tvm_ffi: bool = False,
    interpret_uint8_as_fp4x2: bool = False,
    packed_axis: int | None = None,
) -> Any:
    """Returns a CuTe tensor on the same memory, in logical elements, for what `describe` takes.

    A meta or fake tensor gives a fake one to compile against. A QuantizedTensor gives its codes;
    for a block-scaled product, use `cute_gemm_args`. The alignment is the true one, up to the 16
    bytes that a load can use, unless `assumed_align` asks for another that holds.

    `dynamic` names the axes whose size may change from call to call, or maps each to what its size
    is a multiple of. True makes every size dynamic, and every stride but the unit one.
    """
    operand = as_operand(tensor)
    spec = describe(
        operand, interpret_uint8_as_fp4x2=interpret_uint8_as_fp4x2, packed_axis=packed_axis
    )
    align = min(spec.alignment, _WIDEST_LOAD) if assumed_align is None else assumed_align
    if align < 1 or spec.alignment % align:
        raise ArgumentError(f"The tensor is aligned to {spec.alignment} bytes, not to {align}.")
    data = operand if isinstance(operand, Tensor) else operand.data
    return from_spec(data, spec, align, dynamic, enable_tvm_ffi)
