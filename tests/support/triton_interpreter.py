"""Runs Triton kernels on CPU tensors, in a second process.

Triton decides at import whether a process interprets kernels or compiles them, and the tests do
both. Its interpreter has no bfloat16 or FP8 arithmetic and no inline PTX: those are added here.
So is a check that every load and store lies within the allocation of some argument.
"""

import atexit
import contextlib
import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np
import ptx_interpreter
import torch

TRITON_TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}
_allocations = []  # The first and the end address of each that the running kernel was given.
_is_reordered = False  # See `last_axis_outermost`.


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
    name = function.__module__, function.__name__
    work = _worker().submit(_run, *name, launch.grid, arguments, _is_reordered)
    for place, (is_changed, written) in work.result().items():  # Two may share an allocation.
        arguments[place].allocation[is_changed] = written[is_changed]


@contextlib.contextmanager
def last_axis_outermost():
    """Runs a grid's programs with its first axis fastest. Triton's interpreter has it slowest."""
    global _is_reordered
    _is_reordered = True
    try:
        yield
    finally:
        _is_reordered = False


@functools.cache
def _worker():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)
    atexit.register(pool.shutdown)  # A forked parent may leave without joining its threads.
    return pool


def _run(module, name, grid, arguments, is_reordered):
    """Returns each allocation that the kernel changed, after a mask of the changes."""
    global _is_reordered
    _is_reordered = is_reordered
    pointers = {place: x for place, x in enumerate(arguments) if isinstance(x, Pointer)}
    before = {place: pointer.allocation.copy() for place, pointer in pointers.items()}
    _allocations[:] = [np.lib.array_utils.byte_bounds(x.allocation) for x in pointers.values()]
    for place, pointer in pointers.items():
        whole_items = len(pointer.allocation) // pointer.dtype.itemsize * pointer.dtype.itemsize
        memory = torch.from_numpy(pointer.allocation[:whole_items]).view(pointer.dtype)
        arguments[place] = memory[pointer.offset :]
    kernel = getattr(importlib.import_module(module), name)
    with np.errstate(all="ignore"):
        kernel[grid](*arguments)
    return {
        place: (pointer.allocation != before[place], pointer.allocation)
        for place, pointer in pointers.items()
        if not np.array_equal(pointer.allocation, before[place])
    }


def _start_worker():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    import triton.language as tl
    from triton.runtime import interpreter

    _add_low_precision_arithmetic(interpreter)
    tl.inline_asm_elementwise = functools.partial(_inline_assembly, interpreter)
    tl.dot_scaled = functools.partial(_dot_scaled, interpreter)

    _count_with_any_numpy(interpreter)
    _check_addresses(interpreter.InterpreterBuilder)
    _allow_reordering(interpreter.InterpreterBuilder)

    # Triton patches its language again at each nested call, which takes most of a kernel's time.
    interpreter._patch_lang(tl.zeros.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)


def _allow_reordering(builder):
    set_grid_idx = builder.set_grid_idx

    def set_reordered_grid_idx(self, *index):
        if _is_reordered:
            turn = np.ravel_multi_index(index, self.grid_dim)
            index = map(int, np.unravel_index(turn, self.grid_dim, order="F"))
        set_grid_idx(self, *index)

    builder.set_grid_idx = set_reordered_grid_idx


def _check_addresses(builder):
    load, store = builder.create_masked_load, builder.create_masked_store

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            first, last = int(used.min()), int(used.max())
            is_inside = any(start <= first and last < end for start, end in _allocations)
            assert is_inside, "the kernel reaches outside its arguments"

    def checked_load(self, pointers, mask, *options):
        check(pointers, mask)
        return load(self, pointers, mask, *options)

    def checked_store(self, pointers, value, mask, *options):
        check(pointers, mask)
        return store(self, pointers, value, mask, *options)

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store


def _count_with_any_numpy(interpreter):
    """Triton 3.6 takes a loop's bound with int() of a vector, which recent NumPy refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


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


def _inline_assembly(interpreter, text, constraints, arguments, dtype, is_pure, pack):
    tl = interpreter.tl
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    arrays = np.broadcast_arrays(*[x.handle.data for x in arguments])
    carriers = [interpreter._get_np_dtype(each) for each in dtypes]
    text, constraints = getattr(text, "value", text), getattr(constraints, "value", constraints)
    outputs = ptx_interpreter.run(text, constraints, arrays, carriers, pack)
    results = [
        tl.tensor(interpreter.TensorHandle(data, each), tl.block_type(each, list(data.shape)))
        for data, each in zip(outputs, dtypes, strict=True)
    ]
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def _dot_scaled(interpreter, a, a_scale, a_format, b, b_scale, b_format, total):
    """As Triton documents it: scales are [rows, blocks], and FP4's first code is the low one."""

    def values(codes, scales, name):
        if name == "e2m1":
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
        is_e8m0 = scales.dtype.scalar.name == "uint8"
        factors = scales.handle.data.view(
            ml_dtypes.float8_e8m0fnu if is_e8m0 else ml_dtypes.float8_e4m3fn
        )
        factors = factors.astype(np.float32).repeat(codes.shape[1] // factors.shape[1], 1)
        return codes.view(ptx_interpreter.PTX_TYPES[name]).astype(np.float32) * factors

    a_format, b_format = (getattr(name, "value", name) for name in (a_format, b_format))
    product = (
        values(a.handle.data, a_scale, a_format)
        @ values(b.handle.data.T.copy(), b_scale, b_format).T
    )
    return interpreter.tl.tensor(
        interpreter.TensorHandle(total.handle.data + product, total.dtype.scalar), total.type
    )
