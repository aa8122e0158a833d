"""Writes into a cache in one launch.

`job.codes` is the cache, as [pages, heads, slots, head size], and `job.values` is the new tokens.
"""

import torch
from torch import Tensor

from dtype_bridge.tensors.caches import in_torch
from dtype_bridge.tensors.caches.job import CacheWrite
from dtype_bridge.tensors.kernels import gpu
from dtype_bridge.tensors.kernels.triton_cache import WriteConfig, write_rows
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.kernels.triton_rows import row_config
from dtype_bridge.tensors.pages import capacity_of, page_strides
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, next_power_of_two

_LARGEST_HEAD = 4096
_LEAST_PADDED_HEAD = 32  # A shorter head is padded to this many values.
_VALUES_PER_WARP = 512


def _has_dense_rows(tensor: Tensor | None) -> bool:
    """Returns whether the last of the four axes has no gaps. An absent tensor counts as dense."""
    return tensor is None or tensor.stride(3) == 1 or tensor.shape[3] == 1


def _fits_kernel(job: CacheWrite) -> bool:
    """Returns whether the kernel takes this job's types, sizes and strides."""
    batch, heads, tokens, head_size = job.values.shape
    has_usual_types = job.zero_points is None and job.values.dtype != torch.float64
    is_small = head_size <= _LARGEST_HEAD and batch * heads * tokens < 2**31
    is_dense = _has_dense_rows(job.codes) and _has_dense_rows(job.scales)
    return has_usual_types and is_small and is_dense


def _launch_for(job: CacheWrite, scheme: Scheme | None) -> Launch | None:
    """Returns the launch that does the job, or None for a cache that the kernel does not write."""
    if not _fits_kernel(job):
        return None
    batch, heads, tokens, head_size = job.values.shape
    # Each program writes one head of one token, as a vector whose length is a power of two.
    padded_head_size = max(next_power_of_two(head_size), _LEAST_PADDED_HEAD)
    if scheme is None and job.codes.itemsize == 1:
        scheme = Scheme(job.codes.dtype)  # Plain FP8 is written as if its scale were 1.
    quantize_config = None  # It stays None for a cache of 16 bits or more.
    if scheme is not None:
        # `capability` is ignored when a device is given, so 0 is a placeholder.
        quantize_config = row_config(
            scheme, padded_head_size, capability=0, device=job.codes.device
        )
        if quantize_config is None:  # The kernel cannot quantize this scheme.
            return None
    values = job.values if _has_dense_rows(job.values) else job.values.contiguous()
    block_table = None if job.block_table is None else job.block_table.contiguous()
    cache_tensors = job.codes, job.scales, job.tensor_scale, job.tensor_zero_point
    page_count, _, page_size, _ = job.codes.shape
    # They are in the order of the parameters of `write_rows`. Each `page_strides` gives the strides
    # of a tensor's first three axes.
    arguments = (
        values,
        job.positions.contiguous(),
        block_table,
        *[None if x is None else as_bytes(x) for x in cache_tensors],
        tokens,
        capacity_of(job.codes.shape, block_table),
        page_count,
        page_size,
        *page_strides(values),
        *page_strides(job.codes),
        # The scales of the blocks, or without those, any scale for each page and head.
        *page_strides(job.tensor_scale if job.scales is None else job.scales),
        WriteConfig(heads, head_size, padded_head_size, quantize_config),
    )
    options = {"num_warps": max(padded_head_size // _VALUES_PER_WARP, 1), **gpu.OPTIONS}
    # The grid has one program for each head of each token.
    return Launch(write_rows, (batch * tokens * heads,), arguments, options)


def write(job: CacheWrite, scheme: Scheme | None) -> None:
    """Quantizes and stores the new values, with torch's operations where the kernel cannot."""
    launch = _launch_for(job, scheme)
    # The last argument is the WriteConfig, under which a failure is remembered.
    if launch is None or not gpu.try_launching("write_cache", launch.arguments[-1], [launch]):
        in_torch.write(job, scheme)
