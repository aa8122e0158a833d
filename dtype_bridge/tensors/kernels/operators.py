"""Sends a job to its device's kernels, through operators that every torch tracer can record."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.registry import is_available
from dtype_bridge.tensors.kernels import cpu, reference
from dtype_bridge.tensors.kernels.job import Buffers, Job

_JOB = (
    "str element, int bits, SymInt block_rows, SymInt block_columns, str scale_type, str rule, "
    "bool find_global, bool saturate, bool swizzled"
)
_library = torch.library.Library("dtype_bridge", "FRAGMENT")


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator. `torch.library.custom_op` would add 20 microseconds to each call."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dtype_bridge::{name}", fake, lib=_library)
    return getattr(torch.ops.dtype_bridge, name).default


@functools.cache
def _cuda_backend() -> Any:
    if not is_available("triton"):
        return reference
    return importlib.import_module("dtype_bridge.tensors.kernels.gpu")


def _backend(tensor: Tensor) -> Any:
    return cpu if tensor.is_cpu else _cuda_backend() if tensor.is_cuda else reference


def _on_buffers(name: str, tensors: str) -> Any:
    def run(*arguments: Any) -> None:
        if arguments[0].numel():
            getattr(_backend(arguments[0]), name)(Buffers(*arguments[:5]), Job(*arguments[5:]))

    return define(f"{name}({tensors}, {_JOB}) -> ()", run, lambda *_: None)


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
pack = define(
    "pack(Tensor codes, Tensor(a!) data, int bits) -> ()",
    lambda codes, data, bits: _repack(codes, data, bits, False),
    lambda *_: None,
)
unpack = define(
    "unpack(Tensor(a!) codes, Tensor data, int bits) -> ()",
    lambda codes, data, bits: _repack(codes, data, bits, True),
    lambda *_: None,
)
