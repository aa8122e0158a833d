"""Sends a job to its device's kernels, through an operator wherever torch has to record it."""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat import torch as compat
from dtype_bridge.dtypes.registry import is_available
from dtype_bridge.tensors.kernels import cpu, reference
from dtype_bridge.tensors.kernels.job import Buffers, Job

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_JOB = (
    "str element, int bits, SymInt batch, SymInt rows, SymInt columns, SymInt block_rows, "
    "SymInt block_columns, str scale_type, str rule, bool find_global, bool saturate, bool swizzled"
)
_forced: contextvars.ContextVar[Any] = contextvars.ContextVar("backend", default=None)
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


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator. `torch.library.custom_op` would add 20 microseconds to each call."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dtype_bridge::{name}", fake, lib=_library)
    return getattr(torch.ops.dtype_bridge, name).default


def _define_in_place(schema: str, function: Callable[..., None]) -> Any:
    """An operator that writes to its contiguous arguments. `vmap` runs it entry by entry."""
    operator = define(schema, function, lambda *_: None)

    def mapped(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[None, None]:
        pairs = list(zip(arguments, axes, strict=True))
        for entry in range(info.batch_size):
            operator(
                *[x if axis is None else x.select(axis, entry).contiguous() for x, axis in pairs]
            )
        return None, None

    torch.library.register_vmap(operator, mapped, lib=_library)
    return operator


@functools.cache
def _cuda_backend() -> Any:
    if not is_available("triton"):
        return reference
    return importlib.import_module("dtype_bridge.tensors.kernels.gpu")


@contextlib.contextmanager
def using(backend: Any) -> Iterator[None]:
    """Sends every job of this thread to these kernels, so that they can be compared."""
    token = _forced.set(backend)
    try:
        yield
    finally:
        _forced.reset(token)


def _backend(tensor: Tensor) -> Any:
    if (forced := _forced.get()) is not None:
        return forced
    return cpu if tensor.is_cpu else _cuda_backend() if tensor.is_cuda else reference


def run(name: str, buffers: Buffers, job: Job) -> None:
    """Runs "quantize" or "dequantize" on real tensors."""
    if not (job.batch and job.rows and job.columns):
        return
    kernel = getattr(_backend(buffers.values), name)
    count = 1 if buffers.global_scale is None else buffers.global_scale.numel()
    if count == 1:
        kernel(buffers, job)
        return
    # A kernel takes one global scale, so a batch that has several goes entry by entry.
    job = job._replace(batch=job.batch // count)
    for entry in range(count):
        parts: Any = [None if t is None else t.view(count, -1)[entry] for t in buffers[:5]]
        parts.append(None if buffers.seed is None else buffers.seed + entry)
        kernel(Buffers(*parts), job)


def _on_buffers(name: str, tensors: str) -> Callable[[Buffers, Job], None]:
    operator = _define_in_place(
        f"{name}({tensors}, Tensor? seed, {_JOB}) -> ()",
        lambda *arguments: run(name, Buffers(*arguments[:6]), Job(*arguments[6:])),
    )

    def call(buffers: Buffers, job: Job) -> None:
        if is_eager(buffers.values):
            run(name, buffers, job)
        else:
            operator(*buffers, *job)

    return call


def _repack(codes: Tensor, data: Tensor, bits: int, unpack: bool) -> None:
    if codes.numel():
        (cpu if codes.is_cpu else reference).repack(codes, data, bits, unpack)


quantize = _on_buffers(
    "quantize",
    "Tensor values, Tensor(a!) data, Tensor(b!)? scale, Tensor(c!)? zero, Tensor(d!)? second",
)
dequantize = _on_buffers(
    "dequantize", "Tensor(a!) values, Tensor data, Tensor? scale, Tensor? zero, Tensor? second"
)
pack = _define_in_place(
    "pack(Tensor codes, Tensor(a!) data, int bits) -> ()",
    lambda codes, data, bits: _repack(codes, data, bits, False),
)
unpack = _define_in_place(
    "unpack(Tensor(a!) codes, Tensor data, int bits) -> ()",
    lambda codes, data, bits: _repack(codes, data, bits, True),
)
