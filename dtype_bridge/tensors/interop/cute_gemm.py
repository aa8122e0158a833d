"""The arguments of a block-scaled product, as CUTLASS's and cudnn-frontend's kernels take them.

The names are CUTLASS's: L is the batch, `sfa` and `sfb` are the scales of a and b, and `c` is the
output. TMA is the GPU's unit for copying tiles, and needs each row or column aligned to 16 bytes.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.tensors.interop.block_scaled import (
    TMA_ALIGNMENT,
    is_tma_aligned,
    with_aligned_rows,
    with_tiled_scales,
)
from dtype_bridge.tensors.interop.cute import cute_module, from_spec
from dtype_bridge.tensors.interop.dlpack import borrowed
from dtype_bridge.tensors.interop.scale_layouts import atoms_of
from dtype_bridge.tensors.interop.tensor_spec import TensorSpec, describe, has_memory
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import FP4_PAIRS, format_of
from dtype_bridge.tensors.views import shapes

_View = TypeVar("_View")
# These list the axes from the innermost: of matrices (rows, columns, L), and of the 6-D scales.
_ROW_MAJOR_ORDER = 1, 0, 2
_COLUMN_MAJOR_ORDER = 0, 1, 2
_ATOM_ORDER = 3, 1, 0, 4, 2, 5


class GemmViews(NamedTuple, Generic[_View]):
    a: _View  # (M, K, L)
    b: _View  # (N, K, L)
    sfa: _View  # (32, 4, M / 128, 4, blocks / 4, L)
    sfb: _View  # (32, 4, N / 128, 4, blocks / 4, L)
    c: _View  # (M, N, L)


@dataclass(frozen=True)
class CuteGemmArgs:
    """`a`, `b`, `sfa`, `sfb` and `c` are CuTe tensors, and `torch` has the same as torch views."""

    a: Any
    b: Any
    sfa: Any
    sfb: Any
    c: Any
    torch: GemmViews[Tensor]
    mnkl: tuple[int, int, int, int]
    majors: tuple[str, str, str]  # The axis with unit stride in a, b and c, such as "k", "k", "n".
    block: int  # The values that share a scale: CUTLASS's sf_vec_size.
    alpha: Tensor  # The product of the global scales: one float32, or one for each of L.
    _dtypes: tuple[DataType, ...]

    @functools.cached_property
    def pointers(self) -> GemmViews[Any]:
        """The five as `cute.Pointer`s, which are valid while this object lives."""
        cute = cute_module()
        pointers = []
        for view, dtype in zip(self.torch, self._dtypes, strict=True):
            address = view.data_ptr() if has_memory(view) else 0  # Meta and fake tensors have none.
            space = cute.AddressSpace.generic if view.is_cpu else cute.AddressSpace.gmem
            element = library_type(dtype, "cutlass")
            pointers.append(cute.runtime.make_ptr(element, address, space, TMA_ALIGNMENT))
        return GemmViews(*pointers)


class _KernelTensor(NamedTuple):
    """One of a, b, sfa, sfb and c, with all that is needed to make its CuTe tensor."""

    view: Tensor
    spec: TensorSpec
    axis_letters: str  # The size of the product that each axis follows, or "-", such as "mkl".
    order: tuple[int, ...]  # The axes, from the innermost.

    @property
    def major(self) -> str:
        """The letter of the axis with unit stride."""
        return self.axis_letters[self.order[0]]


def _batch_last(matrices: Tensor) -> Tensor:
    """Returns [L, rows, columns] as the view (rows, columns, L).

    torch allows any stride for L = 1, so that one is set to the extent of a whole matrix.
    """
    if matrices.shape[0] > 1:
        return matrices.permute(1, 2, 0)
    _, rows, columns = matrices.shape
    _, row_stride, column_stride = matrices.stride()
    matrix_stride = max(rows * row_stride, columns * column_stride)
    return matrices.as_strided((rows, columns, 1), (row_stride, column_stride, matrix_stride))


def _codes_for_kernel(q: QuantizedTensor, axis_letters: str) -> _KernelTensor:
    """Returns the codes of `q`, [rows, K] or [L, rows, K], as the view (rows, K, L).

    They are copied only if TMA cannot read them. `axis_letters` names the view's axes, as "mkl".
    """
    codes = q.data if q.ndim == 3 else q.data[None]
    is_row_major = is_tma_aligned(codes, unit_axis=2)
    has_byte_codes = format_of(q.element_type).bits == 8  # Packed codes must run along K.
    is_readable = is_row_major or (has_byte_codes and is_tma_aligned(codes, unit_axis=1))
    if not is_readable:
        codes = with_aligned_rows(codes)
        is_row_major = True
    view = _batch_last(codes)  # (rows, K, L)
    # The view counts bytes, and the spec counts values. In both, K is now axis 1. `_with` relabels
    # q with the view as its codes, only so that `describe` can convert the strides.
    shape = torch.Size([*q.shape[-2:], view.shape[2]])
    spec = describe(q._with(data=view, shape=shape, axis=1))
    order = _ROW_MAJOR_ORDER if is_row_major else _COLUMN_MAJOR_ORDER
    return _KernelTensor(view, spec, axis_letters, order)


def _scales_for_kernel(q: QuantizedTensor, axis_letters: str) -> _KernelTensor:
    """Returns the swizzled scales of `q` in CUTLASS's view (32, 4, rows / 128, 4, blocks / 4, L).

    `axis_letters` names those axes, with "-" for the fixed sizes within a tile, as in "--m-kl".
    """
    view = atoms_of(q)
    return _KernelTensor(view, describe(view), axis_letters, _ATOM_ORDER)


def _output_for_kernel(out: Tensor) -> _KernelTensor:
    """Returns the output as the kernel writes it. It cannot be copied, so it has to be aligned.

    Raises ArgumentError if TMA can write it neither by rows nor by columns.
    """
    matrices = out if out.dim() == 3 else out[None]
    is_row_major = is_tma_aligned(matrices, unit_axis=2)
    if not is_row_major and not is_tma_aligned(matrices, unit_axis=1):
        raise ArgumentError(
            f"TMA writes out in rows or columns that each start at a multiple of {TMA_ALIGNMENT} "
            f"bytes, but its strides are {out.stride()}. Allocate it wider, and pass a slice."
        )
    view = _batch_last(matrices.detach())
    order = _ROW_MAJOR_ORDER if is_row_major else _COLUMN_MAJOR_ORDER
    # `packed_axis` matters only for an FP4 output, whose pairs lie along the unit stride.
    spec = describe(view, packed_axis=order[0])
    return _KernelTensor(view, spec, axis_letters="mnl", order=order)


def _check_shapes(a: QuantizedTensor, b: QuantizedTensor, out: Tensor) -> None:
    """Raises ArgumentError unless `out` has the shape of `a @ b`, and all are on one device."""
    if a.ndim not in (2, 3) or b.ndim not in (2, 3) or a.shape[-1] != b.shape[-2]:
        raise ArgumentError(
            f"a is [M, K] and b is [K, N], with at most one batch axis, but the shapes are "
            f"{tuple(a.shape)} and {tuple(b.shape)}. A weight [N, K] goes in as w.mT."
        )
    if a.ndim == b.ndim == 3 and a.shape[0] != b.shape[0]:
        raise ArgumentError(f"a has a batch of {a.shape[0]}, and b one of {b.shape[0]}.")
    # A batch on b alone is a stack of experts. Each row of a meets one, so it adds no axis.
    wanted = (*a.shape[:-1], b.shape[-1])
    # torch counts FP4 in pairs, and `describe` in values.
    given = describe(out).shape if out.dtype == FP4_PAIRS else tuple(out.shape)
    if given != wanted:
        raise ArgumentError(f"out has shape {given}, but the product has {wanted}.")
    if not a.device == b.device == out.device:
        raise ArgumentError(f"a, b and out are on {a.device}, {b.device} and {out.device}.")


def _with_batch_as_rows(a: QuantizedTensor, out: Tensor) -> tuple[QuantizedTensor, Tensor]:
    """Returns `a` and `out` as one tall matrix each, since the kernels do not broadcast `b`."""
    if not out.is_contiguous():
        raise ArgumentError("With a batch on a alone, out must be contiguous.")
    batch, rows, depth = a.shape
    return shapes.reshaped_sharing_codes(a, (batch * rows, depth)), out.flatten(0, 1)


def _alpha(a: QuantizedTensor, w: QuantizedTensor) -> Tensor:
    """Returns the product of the global scales, or 1 if there are none.

    `w` is the transpose of the caller's `b`. Raises ArgumentError for a global scale on each row.
    """
    alpha = a.data.new_ones((), dtype=torch.float32)
    for role, q in ("a", a), ("b", w):
        if q.batch_dims > q.ndim - 2:  # The axes with their own global scales include the rows.
            raise ArgumentError(f"{role} has a global scale for each row, which no alpha can hold.")
        if q.global_scale is not None:
            alpha = alpha * q.global_scale
    return alpha


def _dynamic_letters(dynamic: bool | str) -> str:
    """Returns a user's `dynamic` as the letters, among "mnkl", of the sizes that may change."""
    if isinstance(dynamic, bool):
        return "mnkl" if dynamic else ""
    if isinstance(dynamic, str):
        letters = dynamic.strip().lower()
        if set(letters) <= set("mnkl"):
            return letters
    raise ArgumentError(f'dynamic is True, or some of the letters "mnkl", not {dynamic!r}.')


def _dynamic_axes(spec: TensorSpec, axis_letters: str, dynamic_letters: str) -> dict[int, int]:
    """Returns {axis: the number that its size is always a multiple of} for the dynamic axes.

    `axis_letters` names the axes of `spec`, such as "mkl", and `dynamic_letters` the sizes that may
    change, such as "m". The multiple is 1, but along the axis with unit stride it is the fewest
    values that keep the next row aligned for TMA.
    """
    bits = format_of(spec.dtype).bits
    aligned_run = math.lcm(8 * TMA_ALIGNMENT, bits) // bits  # The fewest values that end aligned.
    multiples = {}
    for axis, letter in enumerate(axis_letters):
        if letter in dynamic_letters:
            multiples[axis] = aligned_run if spec.strides[axis] == 1 else 1
    return multiples


def _as_cute_tensor(tensor: _KernelTensor, dynamic_letters: str, enable_tvm_ffi: bool) -> Any:
    """Returns the CuTe tensor, whose axes are dynamic if their letter is in `dynamic_letters`."""
    return from_spec(
        tensor.view,
        tensor.spec,
        align=TMA_ALIGNMENT,
        dynamic=_dynamic_axes(tensor.spec, tensor.axis_letters, dynamic_letters),
        enable_tvm_ffi=enable_tvm_ffi,
        order=tensor.order,
    )


def _tiled_operands(
    a: QuantizedTensor, b: QuantizedTensor
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Returns `a` and the transpose of `b`: both [rows, K], with their scales in 128 x 4 tiles.

    Raises ArgumentError unless they have one block size and scale type.
    """
    a = with_tiled_scales(a, role="a")
    w = with_tiled_scales(b.mT, role="b")
    if (a.scheme.block, a.scheme.scale) != (w.scheme.block, w.scheme.scale):
        raise ArgumentError(
            f"a is {a.scheme} and b is {w.scheme}, but they need one block size and scale type."
        )
    return a, w


def cute_gemm_args(
    a: QuantizedTensor,
    b: QuantizedTensor,
    out: object,
    *,
    dynamic: bool | str = False,
    enable_tvm_ffi: bool = False,
) -> CuteGemmArgs:
    """Returns the arguments with which a block-scaled CuTe kernel computes `alpha * (a @ b)`.

    `a` is [M, K] and `b` is [K, N], so a weight goes in as `w.mT`. Both may have a batch axis. With
    one on `b` alone, it is a stack of experts, as the grouped kernels take it. The scales always
    come swizzled, and are copied unless they already are. Meta tensors are enough to compile.

    `dynamic` names the sizes that may change from call to call, such as "m", or is True for all.
    """
    for role, operand in ("a", a), ("b", b):
        if not isinstance(operand, QuantizedTensor):
            raise ArgumentError(
                f"{role} must be a QuantizedTensor, not a {type(operand).__name__}."
            )
    # Another library's array becomes a tensor on the same memory.
    out = out if isinstance(out, Tensor) else borrowed(out, role="out")
    _check_shapes(a, b, out)
    if a.ndim > b.ndim:
        a, out = _with_batch_as_rows(a, out)
    a, w = _tiled_operands(a, b)
    alpha = _alpha(a, w)

    tensors = GemmViews(
        a=_codes_for_kernel(a, axis_letters="mkl"),
        b=_codes_for_kernel(w, axis_letters="nkl"),
        c=_output_for_kernel(out),
        sfa=_scales_for_kernel(a, axis_letters="--m-kl"),
        sfb=_scales_for_kernel(w, axis_letters="--n-kl"),
    )
    dynamic_letters = _dynamic_letters(dynamic)
    rows, depth, _ = tensors.a.spec.shape
    columns, _, batch = tensors.b.spec.shape
    return CuteGemmArgs(
        a=_as_cute_tensor(tensors.a, dynamic_letters, enable_tvm_ffi),
        b=_as_cute_tensor(tensors.b, dynamic_letters, enable_tvm_ffi),
        sfa=_as_cute_tensor(tensors.sfa, dynamic_letters, enable_tvm_ffi),
        sfb=_as_cute_tensor(tensors.sfb, dynamic_letters, enable_tvm_ffi),
        c=_as_cute_tensor(tensors.c, dynamic_letters, enable_tvm_ffi),
        torch=GemmViews(*[tensor.view for tensor in tensors]),
        mnkl=(rows, columns, depth, batch),
        majors=(tensors.a.major, tensors.b.major, tensors.c.major),
        block=a.scheme.block[0],
        alpha=alpha,
        _dtypes=tuple(tensor.spec.dtype for tensor in tensors),
    )
