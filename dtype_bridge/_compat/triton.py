"""Compiling a Triton kernel for a GPU that is not here, for which Triton has no public call."""

from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.backends.compiler
import triton.runtime.jit
from torch import Tensor


def _is_compiled_in(parameter: Any, value: object) -> bool:
    """Returns whether Triton makes this argument a constant, as it does None and the integer 1."""
    if parameter.is_constexpr or value is None:
        return True
    is_one = type(value) is int and value == 1
    return is_one and not parameter.do_not_specialize


def _is_multiple_of_16(value: object) -> bool:
    """Returns whether an integer, or a tensor's address, is a multiple of 16."""
    if isinstance(value, Tensor):  # Its storage is taken to be aligned.
        offset_bytes = int(value.storage_offset()) * value.itemsize
        return offset_bytes % 16 == 0
    return isinstance(value, int) and value % 16 == 0


def compile_for(
    kernel: Any, arguments: Sequence[object], options: Mapping[str, object], capability: int
) -> Any:
    """Returns the compiled kernel, specialised on its arguments as Triton's own launch would.

    `capability` is as cuDNN counts it: 900 for Hopper, where Triton says 90.

    `arguments` has a value for each of the kernel's parameters, in order. `options` are those of a
    launch, such as num_warps.
    """
    type_by_name = {}  # As Triton spells it, such as "*bf16" or "i32".
    constant_by_name = {}
    assumptions_by_position = {}
    for position, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if _is_compiled_in(parameter, value):
            type_by_name[parameter.name] = "constexpr"
            constant_by_name[parameter.name] = value
            continue
        type_by_name[parameter.name] = triton.runtime.jit.mangle_type(value)
        if _is_multiple_of_16(value) and not parameter.do_not_specialize:
            assumptions_by_position[(position,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(
        kernel, type_by_name, constant_by_name, assumptions_by_position
    )
    target = triton.backends.compiler.GPUTarget("cuda", capability // 10, warp_size=32)
    return triton.compile(source, target, options)


def can_convert_fp4_to_bfloat16() -> bool:
    """Returns whether Triton's assembler has `cvt.rn.bf16x2.e2m1x2`, as it does from 3.8 on."""
    major, minor, *_ = triton.__version__.split(".")
    return (int(major), int(minor)) >= (3, 8)
