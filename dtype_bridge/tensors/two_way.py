"""Quantizes a matrix along its rows and along its columns, as a training step needs both.

Both results are [rows, K] operands of `linear`: the second is that of the transpose.

A job names two schemes. The values are rounded in `job.scheme`, and then held with no further
rounding in `job.stored`, which tensor cores read. `job.hadamard` is the size of a Hadamard
transform that is applied before quantizing along the columns, or is 1 for none.
"""

import importlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.registry import is_available
from dtype_bridge.tensors.kernels.backends import define
from dtype_bridge.tensors.kernels.job import SIGN_BITS, OneWay, TwoWayJob
from dtype_bridge.tensors.layout import layout_of, normalize_axis
from dtype_bridge.tensors.leaves import from_leaves
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.hadamard import hadamard
from dtype_bridge.tensors.scaling import ScaleOptions
from dtype_bridge.tensors.shards import Cuts, quantize_part
from dtype_bridge.tensors.spec import QuantizedSpec, scheme_from_numbers, scheme_to_numbers
from dtype_bridge.tensors.storage import as_bytes, ceil_div
from dtype_bridge.tensors.views.restating import restated
from dtype_bridge.tensors.views.shapes import with_scale_tiles


class BothWays(NamedTuple):
    by_rows: QuantizedTensor
    by_columns: QuantizedTensor | None  # None if it was not asked for.


def _hadamard_along_columns(x: Tensor, hadamard_size: int) -> Tensor:
    """Returns `x` after the signed Hadamard transform of each run of `hadamard_size` rows.

    Rows of zeros fill up the last run. A size of 1 means no transform.
    """
    if hadamard_size == 1:
        return x
    sign_positions = torch.arange(hadamard_size, device=x.device) % 16  # The 16 signs repeat.
    # Bit i of SIGN_BITS is set if TransformerEngine negates row i of a run before its transform.
    is_negated = (SIGN_BITS >> sign_positions) & 1
    missing_rows = -len(x) % hadamard_size
    padded = functional.pad(x, (0, 0, 0, missing_rows)) if missing_rows else x
    return hadamard(padded.float(), hadamard_size, axis=0, signs=1 - 2 * is_negated)


def _seed_of(seeds: Tensor | None, direction: int) -> Tensor | None:
    """Returns one of the two `seeds`, as a tensor [1]: direction 0 is the rows, and 1 the columns.

    `seeds` is None, and so is the result, unless the rounding is stochastic.
    """
    return None if seeds is None else seeds[direction : direction + 1]


def _quantize_one_way(
    x: Tensor, job: TwoWayJob, seed: Tensor | None, cuts: Cuts | None = None
) -> QuantizedTensor:
    """Quantizes `x` along its last axis in `job.scheme`, and returns those values in `job.stored`.

    With a `seed`, rounding is stochastic. With `cuts`, x is one rank's part of a matrix, and gets
    the scales of the whole.
    """
    q = quantize_part(x, job.scheme, cuts, ScaleOptions(seed=seed))
    # The values stay the same, in the scheme that tensor cores read.
    q = restated(q, job.stored)
    # With `tile_batch_dims=0`, the scales of all rows are swizzled as one matrix.
    return with_scale_tiles(q, tile_batch_dims=0) if job.swizzled else q


def in_two_passes(
    x: Tensor, job: TwoWayJob, seeds: Tensor | None, wants_columns: bool, cuts: Cuts | None = None
) -> BothWays:
    """Quantizes each direction in turn, for any scheme and device. `in_one_pass` has to agree.

    Without `wants_columns`, the second result is None. `seeds` holds one for each direction, for
    stochastic rounding, or is None. With `cuts`, x is one rank's part of a matrix, and gets the
    scales of the whole.
    """
    by_rows = _quantize_one_way(x, job, _seed_of(seeds, direction=0), cuts)
    if not wants_columns:
        return BothWays(by_rows, None)
    block = job.scheme.block
    # With one scale or square blocks, the transpose has the same blocks and can share codes.
    is_symmetric = not block or block == (block[0], block[0])
    has_transform = job.hadamard != 1
    # Another stored scheme, a transform or random rounding makes the two directions differ.
    has_same_codes = job.stored == job.scheme and not has_transform and seeds is None
    if is_symmetric and has_same_codes:
        return BothWays(by_rows, by_rows.mT)

    transpose = _hadamard_along_columns(x, job.hadamard).mT
    # The ranks that divide the rows of x divide the columns of its transpose.
    transposed_cuts = None if cuts is None else cuts.moved(new_axes={0: 1, 1: 0})
    by_columns = _quantize_one_way(transpose, job, _seed_of(seeds, direction=1), transposed_cuts)
    return BothWays(by_rows, by_columns)


def _result_specs(x: Tensor, job: TwoWayJob, wants_columns: bool) -> list[QuantizedSpec]:
    """Returns the spec of `x` once quantized, and with `wants_columns` that of its transpose."""
    rows, columns = x.shape
    shapes = [(rows, columns)]
    if wants_columns:
        # The Hadamard transform takes whole runs of `job.hadamard` rows.
        padded_rows = ceil_div(rows, job.hadamard) * job.hadamard
        shapes.append((columns, padded_rows))
    axis = normalize_axis(-1, rank=2, scheme=job.stored)
    return [
        QuantizedSpec(job.stored, torch.Size(shape), axis, x.dtype, job.swizzled)
        for shape in shapes
    ]


def _empty_leaves(spec: QuantizedSpec, x: Tensor) -> list[Tensor]:
    """Returns room for the codes, scales and any global scale, laid out as kernels read them.

    `spec` describes one direction's result, and `x` gives only the device.
    """
    scheme = spec.scheme
    # With `tile_batch_dims=0`, the scales of all rows are swizzled as one matrix.
    layout = layout_of(spec.shape, scheme, spec.axis, tile_batch_dims=0 if spec.swizzled else None)
    data = x.new_empty(layout.data, dtype=torch.uint8)  # `layout.data` is a shape in bytes.
    if scheme.scale != DataType.FLOAT32:  # 8-bit scales are held as bytes.
        scale = x.new_empty(layout.scale_shape(spec.swizzled), dtype=torch.uint8)
    elif scheme.block == (128,):  # cuBLASLt reads this [rows, blocks] grid in column-major order.
        scale = x.new_empty(layout.grid[::-1], dtype=torch.float32).mT
    else:
        scale = x.new_empty(layout.grid, dtype=torch.float32)
    if scheme.global_scale:
        return [data, scale, x.new_empty((), dtype=torch.float32)]
    return [data, scale]


def job_of(schemes: list[int], swizzled: bool, size: int) -> TwoWayJob:
    """Returns the job that the operator's arguments describe. `size` is that of the transform.

    `schemes` holds two schemes as numbers: the one to quantize in, and then the one to store in.
    """
    numbers = iter(schemes)
    scheme = scheme_from_numbers(numbers)
    stored = scheme_from_numbers(numbers)
    return TwoWayJob(scheme, stored, swizzled, hadamard=size)


def _allocate(
    x: Tensor,
    seeds: Tensor | None,
    schemes: list[int],
    swizzled: bool,
    hadamard_size: int,
    wants_columns: bool,
) -> list[Tensor]:
    """Returns the operator's outputs, uninitialized."""
    specs = _result_specs(x, job_of(schemes, swizzled, hadamard_size), wants_columns)
    return [tensor for spec in specs for tensor in _empty_leaves(spec, x)]


def _try_filling_in_triton(x: Tensor, direction_buffers: list[OneWay], job: TwoWayJob) -> bool:
    """Fills the outputs of one or both directions in Triton, and returns whether that worked.

    `direction_buffers` has the outputs for the rows, and then those for the columns if wanted.
    """
    if not is_available("triton"):
        return False
    kernels = importlib.import_module("dtype_bridge.tensors.kernels.gpu_two_way")
    by_columns = direction_buffers[1] if len(direction_buffers) == 2 else None
    return bool(kernels.try_quantizing(x, direction_buffers[0], by_columns, job))


def _fill_without_kernel(x: Tensor, direction_buffers: list[OneWay], job: TwoWayJob) -> None:
    """Fills the outputs of one or both directions, each with a pass of its own."""
    matrices = x, _hadamard_along_columns(x, job.hadamard).mT
    # `direction_buffers` has only the first entry if the columns were not asked for.
    for way, matrix in zip(direction_buffers, matrices, strict=False):
        q = _quantize_one_way(matrix, job, way.seed)
        way.data.copy_(as_bytes(q.data))
        way.scale.copy_(as_bytes(q.scale))
        if way.global_scale is not None and q.global_scale is not None:
            way.global_scale.copy_(q.global_scale)


def _run(
    x: Tensor,
    seeds: Tensor | None,
    schemes: list[int],
    swizzled: bool,
    hadamard_size: int,
    wants_columns: bool,
) -> list[Tensor]:
    """Implements the operator: returns the codes, scales and any global scale of each direction.

    Those of `x` come first, and with `wants_columns` those of its transpose follow. `schemes` holds
    two schemes as numbers: the one to quantize in, and the one to store in.
    """
    job = job_of(schemes, swizzled, hadamard_size)
    direction_buffers = []
    outputs: list[Tensor] = []
    for direction, spec in enumerate(_result_specs(x, job, wants_columns)):
        # They are allocated here, and filled in below.
        tensors = _empty_leaves(spec, x)
        data, scale = tensors[:2]
        global_scale = tensors[2] if spec.scheme.global_scale else None
        direction_buffers.append(OneWay(data, scale, global_scale, _seed_of(seeds, direction)))
        outputs += tensors
    if not _try_filling_in_triton(x, direction_buffers, job):
        _fill_without_kernel(x, direction_buffers, job)
    return outputs


OPERATOR = define(
    "quantize_both_ways(Tensor x, Tensor? seeds, int[] schemes, bool swizzled, int hadamard, "
    "bool wants_columns) -> Tensor[]",
    _run,
    _allocate,
)


def in_one_pass(x: Tensor, job: TwoWayJob, seeds: Tensor | None, wants_columns: bool) -> BothWays:
    """Quantizes `x`, and with `wants_columns` its transpose too, in one GPU kernel.

    `job.fits_tiles` has to be true. The results are those of `in_two_passes`. `seeds` holds one for
    each direction, for stochastic rounding, or is None.
    """
    # An operator takes no Scheme, and returns a flat list of both results' codes and scales.
    schemes = scheme_to_numbers(job.scheme) + scheme_to_numbers(job.stored)
    tensors = iter(OPERATOR(x, seeds, schemes, job.swizzled, job.hadamard, wants_columns))
    results = [from_leaves(spec, tensors) for spec in _result_specs(x, job, wants_columns)]
    return BothWays(results[0], results[1] if wants_columns else None)
