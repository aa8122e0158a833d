"""Runs Triton kernels on CPU tensors, in a second process.

Triton decides at import whether a process interprets kernels or compiles them, and the tests do
both. Its interpreter has no bfloat16 or FP8 arithmetic and no inline PTX, which ml_dtypes supplies.
"""

import functools
import importlib
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

PTX_TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
TRITON_TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}


class Pointer(NamedTuple):
    """A tensor argument as a kernel sees it: a typed address within an allocation."""

    allocation: np.ndarray
    dtype: torch.dtype
    offset: int


def allocation_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def interpret(launch):
    """Does to the launch's tensors what the kernel would."""
    arguments = [
        Pointer(allocation_of(x), x.dtype, x.storage_offset()) if isinstance(x, torch.Tensor) else x
        for x in launch.arguments
    ]
    function = launch.kernel.fn
    work = _worker().submit(_run, function.__module__, function.__name__, launch.grid, arguments)
    for place, written in work.result().items():
        arguments[place].allocation[:] = written


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)


def _run(module, name, grid, arguments):
    """Returns the allocations that the kernel changed, by the argument's place."""
    pointers = {place: x for place, x in enumerate(arguments) if isinstance(x, Pointer)}
    before = {place: pointer.allocation.copy() for place, pointer in pointers.items()}
    for place, pointer in pointers.items():
        whole_items = len(pointer.allocation) // pointer.dtype.itemsize * pointer.dtype.itemsize
        memory = torch.from_numpy(pointer.allocation[:whole_items]).view(pointer.dtype)
        arguments[place] = memory[pointer.offset :]
    kernel = getattr(importlib.import_module(module), name)
    with np.errstate(all="ignore"):
        kernel[grid](*arguments)
    return {
        place: pointer.allocation
        for place, pointer in pointers.items()
        if not np.array_equal(pointer.allocation, before[place])
    }


def _start_worker():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    import triton.language as tl
    from triton.runtime import interpreter

    _add_low_precision_arithmetic(interpreter)
    tl.inline_asm_elementwise = functools.partial(_convert_as_ptx_does, interpreter)

    # Triton patches its language again at each nested call, which takes most of a kernel's time.
    interpreter._patch_lang(tl.zeros.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)


def _add_low_precision_arithmetic(interpreter):
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle

    def widened(x):
        if x.dtype.scalar.name not in TRITON_TYPES:
            return x
        return handle(x.data.view(TRITON_TYPES[x.dtype.scalar.name]).astype(np.float32), tl.float32)

    def stored(values, dtype):
        carrier = interpreter._get_np_dtype(dtype)
        return handle(values.astype(TRITON_TYPES.get(dtype.name, carrier)).view(carrier), dtype)

    def cast(self, x, dtype, rounding=None):
        return stored(widened(x).data, dtype.scalar)

    def binary_op(self, left, right, operation, plain=builder.binary_op):
        if left.dtype.scalar.name not in TRITON_TYPES:
            return plain(self, left, right, operation)
        return stored(operation(widened(left).data, widened(right).data), left.dtype.scalar)

    def dot(self, a, b, total, *options):
        left, right = (widened(x).data.astype(total.data.dtype) for x in (a, b))
        return handle(left @ right + total.data, total.dtype.scalar)

    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.binary_op, builder.create_dot = binary_op, dot
    builder.get_bf16 = lambda self, value: stored(np.array([value], np.float32), tl.bfloat16)


def _convert_as_ptx_does(interpreter, text, constraints, arguments, dtype, is_pure, pack):
    """`cvt.rn.satfinite` as PTX's manual defines it. The first value takes the high bits."""
    registers = [x.handle.data.reshape(-1, pack)[:, n] for x in arguments for n in range(pack)]

    def code_of(number, kind):
        record, values = ml_dtypes.finfo(PTX_TYPES[kind]), registers[int(number) - 1]
        codes = values.clip(-float(record.max), float(record.max)).astype(PTX_TYPES[kind])
        return np.where(np.isnan(values), 2 ** (record.bits - 1) - 1, codes.view(np.uint8))

    columns = []
    for kind, high, low in re.findall(r"cvt.rn.satfinite.(\w+)x2.f32 \w+, \$(\d), \$(\d)", text):
        if kind == "e2m1":
            columns.append(code_of(low, kind) | code_of(high, kind) << 4)
        else:
            columns += [code_of(low, kind), code_of(high, kind)]
    data = np.stack(columns, 1).astype(np.uint8).reshape(arguments[0].handle.data.shape)
    tl = interpreter.tl
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))
