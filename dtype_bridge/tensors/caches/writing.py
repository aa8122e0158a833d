"""write_cache: its checks, and its operator for compiled graphs.

A cache is [pages, heads, slots, head size]. A job is a CacheWrite: the cache's plain tensors, the
new values and their positions.
"""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import Links
from dtype_bridge.tensors.caches import in_torch
from dtype_bridge.tensors.caches.job import CacheWrite
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.pages import capacity_of, check_block_table, check_integers
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import scheme_from_numbers, scheme_to_numbers
from dtype_bridge.tensors.storage import WIDE_FLOATS, as_bytes, check_tensor, format_of
from dtype_bridge.tensors.views.writing import check_unexpanded

_PLAIN_CACHES = (*WIDE_FLOATS, torch.float8_e4m3fn, torch.float8_e5m2)


def _run(job: CacheWrite, scheme: Scheme | None) -> None:
    """Does a write on real tensors, in Triton if the cache's device has it."""
    targets = [x for x in (job.codes, job.scales, job.zero_points) if x is not None]
    check_unexpanded(targets)  # It refuses a stride of 0, under which keys would share memory.
    if not job.values.numel():
        return
    writer: ModuleType = in_torch
    if backends.uses_triton(job.codes):
        writer = importlib.import_module("dtype_bridge.tensors.caches.in_triton")
    with torch.inference_mode():  # Only in this mode can inference tensors be written too.
        writer.write(job, scheme)
    torch.autograd.graph.increment_version(targets)  # Inference mode did not count the change.


def _run_flattened(*arguments: Any) -> None:
    """Takes the operator's arguments: a CacheWrite's tensors, and then the scheme as numbers."""
    *tensors, numbers = arguments
    scheme = None if numbers is None else scheme_from_numbers(iter(numbers))
    _run(CacheWrite(*tensors), scheme)


_OPERATOR = backends.define(
    "write_cache(Tensor(a!) codes, Tensor(b!)? scales, Tensor(c!)? zero_points, "
    "Tensor? tensor_scale, Tensor? tensor_zero_point, Tensor values, Tensor positions, "
    "Tensor? block_table, int[]? scheme) -> ()",
    _run_flattened,
    fake=lambda *_: None,
)


def _check_layout(cache: QuantizedTensor) -> None:
    """Refuses a cache in which a new key would change the codes or scales of other keys.

    It also refuses tensor-level scales along too many axes, and a copy that stands in for a view,
    since a write to that would be lost.
    """
    scheme = cache.scheme
    links = cache._links or Links()  # They say how it was cut or copied from another tensor.
    # Neighbours along `cache.axis` share a scale if there are blocks, and a byte if packed.
    depends_on_axis = bool(scheme.block) or format_of(scheme.element).bits < 8
    runs_across_keys = depends_on_axis and cache.axis != 3  # A key's values lie along axis 3.
    if len(scheme.block) > 1 or runs_across_keys or cache.swizzled:
        raise ArgumentError(
            f"In {cache}, a key shares blocks or bytes with other keys. Quantize the cache along "
            "its last axis, in a scheme whose blocks have one axis, and do not swizzle it."
        )
    # With no blocks and no zero point, the scale may be [pages] or [pages, heads].
    most_batch_dims = 0 if scheme.block or scheme.zero_point else 2
    if cache.batch_dims > most_batch_dims:
        raise ArgumentError(f"A cache in {scheme} cannot have batch_dims={cache.batch_dims}.")
    # A slice lists "scale" as shared if some of its blocks reach outside it.
    cuts_a_block = bool(scheme.block) and "scale" in links.shared
    if links.is_copy or cuts_a_block:
        raise ArgumentError("This is a copy, or a cut inside a block. Write to the whole cache.")


def _check_operands(
    cache: Tensor | QuantizedTensor, values: Tensor, positions: Tensor, block_table: Tensor | None
) -> None:
    """Refuses operands whose shapes, types or devices do not fit, or that need a gradient."""
    check_tensor(values, "values")
    if cache.ndim != 4 or values.dim() != 4 or values.dtype not in WIDE_FLOATS:
        raise ArgumentError(
            "The cache is [batch, heads, capacity, size] and the values are floats [batch, heads, "
            f"new, size], but the shapes are {tuple(cache.shape)} and {tuple(values.shape)}, in "
            f"{values.dtype}."
        )
    batch, heads, _, head_size = values.shape
    # With a block table, the first axis of the cache counts pages and not sequences.
    fits_batch = block_table is not None or cache.shape[0] == batch
    if not fits_batch or (cache.shape[1], cache.shape[3]) != (heads, head_size):
        raise ArgumentError(
            f"Values of shape {tuple(values.shape)} do not fit a cache of {tuple(cache.shape)}."
        )
    # There is one integer for each sequence. The two strings are for the error.
    check_integers(positions, "positions", "holds the first new key's place", batch)
    if block_table is not None:
        check_block_table(block_table, batch)
    # There are values to write, but the cache has no pages, or a sequence has no slots.
    if values.numel() and not (cache.shape[0] and capacity_of(cache.shape, block_table)):
        raise ArgumentError(f"A cache of shape {tuple(cache.shape)} has no room for a key.")
    for name, x in ("values", values), ("positions", positions), ("block_table", block_table):
        if x is not None and x.device != cache.device:
            raise ArgumentError(f"{name} is on {x.device}, but the cache is on {cache.device}.")
    # A quantized cache has a `_proxy` only while its gradient is being recorded.
    cache_needs_gradient = (
        cache.requires_grad if isinstance(cache, Tensor) else cache._proxy is not None
    )
    if torch.is_grad_enabled() and (values.requires_grad or cache_needs_gradient):
        raise ArgumentError("No gradient flows through a cache. Decode under torch.no_grad().")


def _job_for(
    cache: Tensor | QuantizedTensor, values: Tensor, positions: Tensor, block_table: Tensor | None
) -> CacheWrite:
    """Returns the write on the cache's plain tensors.

    The scales of blocks are written along with the codes. A tensor-level scale is only read.
    """
    # The four Nones are `scales`, `zero_points`, `tensor_scale` and `tensor_zero_point`.
    if isinstance(cache, Tensor):
        return CacheWrite(cache, None, None, None, None, values, positions, block_table)
    job = CacheWrite(cache.data, None, None, None, None, values, positions, block_table)
    if not cache.scheme.block:
        return job._replace(tensor_scale=cache.scale, tensor_zero_point=cache.zero_point)
    # The scales go as uint8, since Inductor cannot write to an E8M0 tensor.
    scales = as_bytes(cache.scale)
    return job._replace(
        scales=scales, zero_points=cache.zero_point, tensor_scale=cache.global_scale
    )


def write_cache(
    cache: Tensor | QuantizedTensor,
    values: Tensor,
    positions: Tensor,
    block_table: Tensor | None = None,
) -> None:
    """Quantizes `values` [batch, heads, new, size], and stores them from `positions[i]` onwards.

    The cache is as for `attention`. A negative position skips its sequence, and a scale that the
    whole cache shares saturates. A place outside the cache is an error on the CPU, and is skipped
    on a GPU, where this is one launch and waits for nothing.
    """
    if isinstance(cache, QuantizedTensor):
        _check_operands(cache, values, positions, block_table)
        _check_layout(cache)
        scheme: Scheme | None = cache.scheme
    else:
        check_tensor(cache, "cache")
        _check_operands(cache, values, positions, block_table)
        if cache.dtype not in _PLAIN_CACHES:
            raise ArgumentError(f"A cache of {cache.dtype} needs scales. Make it with quantize.")
        scheme = None
    # torch negates some views lazily, by a flag that the kernel would not see.
    job = _job_for(cache, values.detach().resolve_neg(), positions, block_table)
    # Real tensors are written at once. A tracer gets the registered operator instead.
    if backends.is_eager(job.codes):
        _run(job, scheme)
    else:
        _OPERATOR(*job, None if scheme is None else scheme_to_numbers(scheme))
