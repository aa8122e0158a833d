"""Compiling a Triton kernel for a GPU that is not here, for which Triton has no public call."""

from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.backends.compiler
import triton.runtime.jit
from torch import Tensor


def compile_for(
    kernel: Any, arguments: Sequence[object], options: Mapping[str, object], capability: int
) -> Any:
    """Returns the compiled kernel, specialised on its arguments as Triton's own launch would.

    `capability` is as cuDNN counts it: 900 for Hopper, where Triton says 90.

    `arguments` has a value for each of the kernel's parameters, in order. `options` are those of a
    launch, such as num_warps.
    """
    types = {}  # By parameter name: Triton's name for the type, such as "*bf16" or "i32".
    constants = {}  # By parameter name: the values that are compiled in.
    attributes = {}  # By parameter position: what the compiler may assume.
    for position, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        is_specialised = not parameter.do_not_specialize
        is_one = is_specialised and type(value) is int and value == 1  # Triton folds it in.
        if parameter.is_constexpr or value is None or is_one:
            types[parameter.name] = "constexpr"
            constants[parameter.name] = value
            continue
        types[parameter.name] = triton.runtime.jit.mangle_type(value)
        # Triton notes the integers, and the addresses, that are multiples of 16. A tensor's storage
        # is taken to be aligned, so its offset in bytes decides.
        number = value.storage_offset() * value.itemsize if isinstance(value, Tensor) else value
        if is_specialised and isinstance(number, int) and number % 16 == 0:
            attributes[(position,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, types, constants, attributes)
    target = triton.backends.compiler.GPUTarget("cuda", capability // 10, warp_size=32)
    return triton.compile(source, target, options)


def can_convert_fp4_to_bfloat16() -> bool:
    """The assembler of Triton 3.8 is the first that has `cvt.rn.bf16x2.e2m1x2`."""
    major, minor, *_ = triton.__version__.split(".")
    return (int(major), int(minor)) >= (3, 8)
