"""Quantizes a matrix along its rows and along its columns, as a training step needs both.

Both results are [rows, K] operands of `linear`: the second is that of the transpose.
"""

import importlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.registry import is_available
from dtype_bridge.tensors.kernels.backends import define
from dtype_bridge.tensors.kernels.job import SIGN_BITS, OneWay, TwoWayJob
from dtype_bridge.tensors.layout import layout_of, normalize_axis
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.rounding.hadamard import hadamard
from dtype_bridge.tensors.scaling import ScaleOptions
from dtype_bridge.tensors.shards import Cuts, quantize_part
from dtype_bridge.tensors.spec import QuantizedSpec, scheme_from_numbers, scheme_to_numbers
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, holder
from dtype_bridge.tensors.views.restating import restated
from dtype_bridge.tensors.views.shapes import retiled


class BothWays(NamedTuple):
    by_rows: QuantizedTensor
    by_columns: QuantizedTensor | None  # None if it was not asked for.


def _transformed(x: Tensor, size: int) -> Tensor:
    """Returns x with zeros after its last row, up to whole runs, through the signed transform."""
    if size == 1:
        return x
    is_negated = (SIGN_BITS >> torch.arange(size, device=x.device) % 16) & 1
    padded = functional.pad(x, (0, 0, 0, -len(x) % size)) if len(x) % size else x
    return hadamard(padded.float(), size, axis=0, signs=1 - 2 * is_negated)


def _one_way(
    x: Tensor, job: TwoWayJob, seed: Tensor | None, cuts: Cuts | None = None
) -> QuantizedTensor:
    q = quantize_part(x, job.scheme, cuts, ScaleOptions(seed=seed))
    q = restated(q, job.stored)
    return retiled(q, 0) if job.swizzled else q


def in_two_passes(
    x: Tensor, job: TwoWayJob, seeds: Tensor | None, wants_columns: bool, cuts: Cuts | None = None
) -> BothWays:
    """The definition, for any scheme and device. `seeds` holds one for each direction.

    With `cuts`, x is one rank's part of a matrix, and gets the scales of the whole.
    """
    by_rows = _one_way(x, job, None if seeds is None else seeds[:1], cuts)
    if not wants_columns:
        return BothWays(by_rows, None)
    block = job.scheme.block
    is_symmetric = not block or block == (block[0], block[0])
    if is_symmetric and job.stored == job.scheme and job.hadamard == 1 and seeds is None:
        return BothWays(by_rows, by_rows.mT)
    transpose = _transformed(x, job.hadamard).mT
    transposed_cuts = None if cuts is None else cuts.moved({0: 1, 1: 0})
    seed = None if seeds is None else seeds[1:]
    return BothWays(by_rows, _one_way(transpose, job, seed, transposed_cuts))


def _specs(x: Tensor, job: TwoWayJob, wants_columns: bool) -> list[QuantizedSpec]:
    rows, columns = x.shape
    transpose = columns, ceil_div(rows, job.hadamard) * job.hadamard
    axis = normalize_axis(-1, 2, job.stored)
    shapes = [(rows, columns), transpose] if wants_columns else [(rows, columns)]
    return [
        QuantizedSpec(job.stored, torch.Size(shape), axis, x.dtype, job.swizzled)
        for shape in shapes
    ]


def _blank(spec: QuantizedSpec, x: Tensor) -> list[Tensor]:
    """Returns room for the codes, scales and any global scale, laid out as kernels read them."""
    scheme = spec.scheme
    layout = layout_of(spec.shape, scheme, spec.axis, tiled_apart=0 if spec.swizzled else None)
    data = x.new_empty(layout.data, dtype=torch.uint8)
    if scheme.scale != DataType.FLOAT32:
        scale = x.new_empty(layout.scale_shape(spec.swizzled), dtype=torch.uint8)
    elif scheme.block == (128,):  # cuBLASLt reads these by columns.
        scale = x.new_empty(layout.grid[::-1], dtype=torch.float32).mT
    else:
        scale = x.new_empty(layout.grid, dtype=torch.float32)
    return (
        [data, scale, x.new_empty((), dtype=torch.float32)]
        if scheme.global_scale
        else [data, scale]
    )


def _assembled(spec: QuantizedSpec, tensors: Iterator[Tensor]) -> QuantizedTensor:
    data = next(tensors).view(holder(format_of(spec.scheme.element)))
    scale = next(tensors).view(holder(format_of(spec.scheme.scale)))
    return assembled(spec, data, scale, next(tensors) if spec.scheme.global_scale else None)


def job_of(schemes: list[int], swizzled: bool, size: int) -> TwoWayJob:
    numbers = iter(schemes)
    scheme = scheme_from_numbers(numbers)
    return TwoWayJob(scheme, scheme_from_numbers(numbers), swizzled, size)


def _allocate(
    x: Tensor,
    seeds: Tensor | None,
    schemes: list[int],
    swizzled: bool,
    size: int,
    wants_columns: bool,
) -> list[Tensor]:
    specs = _specs(x, job_of(schemes, swizzled, size), wants_columns)
    return [tensor for spec in specs for tensor in _blank(spec, x)]


def _run(
    x: Tensor,
    seeds: Tensor | None,
    schemes: list[int],
    swizzled: bool,
    size: int,
    wants_columns: bool,
) -> list[Tensor]:
    job = job_of(schemes, swizzled, size)
    ways = []
    for index, spec in enumerate(_specs(x, job, wants_columns)):
        data, scale, *rest = _blank(spec, x)
        seed = None if seeds is None else seeds[index : index + 1]
        ways.append(OneWay(data, scale, rest[0] if rest else None, seed))

    is_done = False
    if is_available("triton"):
        kernels = importlib.import_module("dtype_bridge.tensors.kernels.gpu_two_way")
        is_done = kernels.try_quantizing(x, ways[0], ways[1] if wants_columns else None, job)
    if not is_done:
        for way, matrix in zip(ways, (x, _transformed(x, size).mT), strict=False):
            q = _one_way(matrix, job, way.seed)
            way.data.copy_(as_bytes(q.data))
            way.scale.copy_(as_bytes(q.scale))
            if way.global_scale is not None and q.global_scale is not None:
                way.global_scale.copy_(q.global_scale)
    outputs = [tensor for way in ways for tensor in (way.data, way.scale, way.global_scale)]
    return [tensor for tensor in outputs if tensor is not None]


OPERATOR = define(
    "quantize_both_ways(Tensor x, Tensor? seeds, int[] schemes, bool swizzled, int hadamard, "
    "bool wants_columns) -> Tensor[]",
    _run,
    _allocate,
)


def in_one_pass(x: Tensor, job: TwoWayJob, seeds: Tensor | None, wants_columns: bool) -> BothWays:
    """Does what `in_two_passes` does with one kernel, for a job that `fits_tiles`, on a GPU."""
    schemes = scheme_to_numbers(job.scheme) + scheme_to_numbers(job.stored)
    tensors = iter(OPERATOR(x, seeds, schemes, job.swizzled, job.hadamard, wants_columns))
    results = [_assembled(spec, tensors) for spec in _specs(x, job, wants_columns)]
    return BothWays(results[0], results[1] if wants_columns else None)
