"""Sends a job to its device's kernels, through an operator wherever torch has to record it.

A job describes one call of a kernel: its formats, and the sizes of a batch of matrices and their
blocks. Buffers are the tensors that the call reads and writes.
"""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from dtype_bridge._compat import torch as compat
from dtype_bridge.dtypes.registry import is_available
from dtype_bridge.tensors.kernels import cpu, reference
from dtype_bridge.tensors.kernels.job import Buffers, Job


class KernelBackend(Protocol):
    """What the modules `cpu`, `gpu` and `reference` each provide."""

    def quantize(self, buffers: Buffers, job: Job) -> None: ...

    def dequantize(self, buffers: Buffers, job: Job) -> None: ...


class _VmapInfo(Protocol):
    batch_size: int


PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_JOB_SCHEMA = (
    "str element, int bits, SymInt batch, SymInt rows, SymInt columns, SymInt block_rows, "
    "SymInt block_columns, str scale_type, str rule, bool find_global, bool saturate, bool swizzled"
)
_BUFFER_COUNT = len(Buffers._fields)
_forced_backend = contextvars.ContextVar[KernelBackend | None]("backend", default=None)
_library = torch.library.Library("dtype_bridge", "FRAGMENT")


def is_tracing() -> bool:
    """Whether a compiler, a dispatch mode or a function transform has to see each operator."""
    return bool(
        torch.compiler.is_compiling()
        or compat.count_dispatch_modes()
        or compat.are_function_transforms_active()
        or compat.is_jit_tracing()
    )


def is_eager(tensor: Tensor) -> bool:
    """Whether a kernel may be handed this tensor's memory directly."""
    return not is_tracing() and type(tensor) in PLAIN_TENSORS and not tensor.is_meta


def define(schema: str, function: Callable[..., object], fake: Callable[..., object]) -> Any:
    """Registers an operator and returns it. `fake` stands in for `function` on fake tensors.

    `torch.library.custom_op` would add 20 microseconds to each call.
    """
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dtype_bridge::{name}", fake, lib=_library)
    return getattr(torch.ops.dtype_bridge, name).default


def _define_in_place(schema: str, function: Callable[..., None]) -> Callable[..., None]:
    """Registers and returns an operator that has no result, but writes to some of its arguments.

    Those have to be contiguous. Under `vmap`, it runs once for each entry of the batch.
    """
    operator = define(schema, function, fake=lambda *_: None)

    def vmap_rule(
        info: _VmapInfo, axes: tuple[int | None, ...], *arguments: Any
    ) -> tuple[None, None]:
        """Runs each entry of the batch in turn. `axes` has each argument's batch axis, or None."""
        for entry in range(info.batch_size):
            entry_arguments = [
                argument if axis is None else argument.select(axis, entry).contiguous()
                for argument, axis in zip(arguments, axes, strict=True)
            ]
            operator(*entry_arguments)
        return None, None  # The operator has no result, and so no batch axis in it.

    torch.library.register_vmap(operator, vmap_rule, lib=_library)
    return operator


@functools.cache
def _cuda_backend() -> KernelBackend:
    """Returns the Triton kernels, which are imported at their first use, or else the reference."""
    if not is_available("triton"):
        return reference
    return importlib.import_module("dtype_bridge.tensors.kernels.gpu")


@contextlib.contextmanager
def using(backend: KernelBackend) -> Iterator[None]:
    """Sends every job of this thread to these kernels, so that they can be compared."""
    token = _forced_backend.set(backend)
    try:
        yield
    finally:
        _forced_backend.reset(token)


def _backend(tensor: Tensor) -> KernelBackend:
    """Returns the kernels that `using` has chosen, or else those of the tensor's device."""
    if (forced := _forced_backend.get()) is not None:
        return forced
    if tensor.is_cpu:
        return cpu
    return _cuda_backend() if tensor.is_cuda else reference


def uses_triton(tensor: Tensor) -> bool:
    """Whether this tensor's jobs go to the Triton kernels."""
    return _backend(tensor) not in (cpu, reference)


def _batch_part(buffers: Buffers, entry: int, count: int) -> Buffers:
    """Cuts each buffer into `count` equal parts along the batch, and returns part `entry`.

    The seed is not cut: `entry` is added to it, so that the parts get different noise.
    """

    def part(tensor: Tensor) -> Tensor:
        return tensor.view(count, -1)[entry]

    return Buffers(
        values=part(buffers.values),
        data=part(buffers.data),
        scale=None if buffers.scale is None else part(buffers.scale),
        zero_point=None if buffers.zero_point is None else part(buffers.zero_point),
        global_scale=None if buffers.global_scale is None else part(buffers.global_scale),
        seed=None if buffers.seed is None else buffers.seed + entry,
    )


def run(name: str, buffers: Buffers, job: Job) -> None:
    """Runs the kernel `name`, "quantize" or "dequantize", which writes its results to `buffers`.

    They have to be real tensors, not traced ones. A job with no values does nothing.
    """
    if not (job.batch and job.rows and job.columns):
        return
    # The back end is the module of kernels for the values' device.
    kernel = getattr(_backend(buffers.values), name)
    global_scale_count = 1 if buffers.global_scale is None else buffers.global_scale.numel()
    if global_scale_count == 1:
        kernel(buffers, job)
        return
    # A kernel takes one global scale. With several, as for a stack of experts, the batch is cut
    # into equal parts, one for each scale.
    job = job._replace(batch=job.batch // global_scale_count)
    for entry in range(global_scale_count):
        kernel(_batch_part(buffers, entry, global_scale_count), job)


def _define_job_operator(name: str, tensor_schema: str) -> Callable[[Buffers, Job], None]:
    """Registers the operator "quantize" or "dequantize", and returns a function that runs a job.

    That function skips the operator unless torch is tracing or the values are no plain tensor.
    `tensor_schema` declares the fields of Buffers before `seed`, in torch's schema syntax.
    """

    def run_flattened(*arguments: Any) -> None:
        # An operator takes no records, so it has the fields of Buffers and then those of Job.
        run(name, Buffers(*arguments[:_BUFFER_COUNT]), Job(*arguments[_BUFFER_COUNT:]))

    operator = _define_in_place(
        f"{name}({tensor_schema}, Tensor? seed, {_JOB_SCHEMA}) -> ()", run_flattened
    )

    def call(buffers: Buffers, job: Job) -> None:
        if is_eager(buffers.values):
            run(name, buffers, job)
        else:
            operator(*buffers, *job)

    return call


def _repack(codes: Tensor, data: Tensor, bits: int, unpack: bool) -> None:
    """Packs `codes` into `data`, or with `unpack` does the reverse."""
    if codes.numel():
        repack = cpu.repack if codes.is_cpu else reference.repack
        repack(codes, data, bits, unpack)


# In these schemas `zero` is the zero point, and `second` is the global scale.
quantize = _define_job_operator(
    "quantize",
    "Tensor values, Tensor(a!) data, Tensor(b!)? scale, Tensor(c!)? zero, Tensor(d!)? second",
)
dequantize = _define_job_operator(
    "dequantize", "Tensor(a!) values, Tensor data, Tensor? scale, Tensor? zero, Tensor? second"
)
pack = _define_in_place(
    "pack(Tensor codes, Tensor(a!) data, int bits) -> ()",
    lambda codes, data, bits: _repack(codes, data, bits, unpack=False),
)
unpack = _define_in_place(
    "unpack(Tensor(a!) codes, Tensor data, int bits) -> ()",
    lambda codes, data, bits: _repack(codes, data, bits, unpack=True),
)
