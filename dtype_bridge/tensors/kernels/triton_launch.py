"""Launches a Triton kernel, or compiles it for a card that is not here."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from dtype_bridge.tensors.kernels.triton_codec import codec_of

__all__ = ["codec_of", "compile_for", "launch"]


def launch(
    kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any], options: dict[str, Any]
) -> None:
    """On the device of the first argument."""
    with torch.cuda.device(arguments[0].get_device()):
        kernel[grid](*arguments, **options)


def compile_for(card: int, kernel: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """Specialised as a launch with these arguments would be. `card` is 900 for an H100."""
    types, constants, attributes = {}, {}, {}
    for place, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        special = not parameter.do_not_specialize
        if (
            parameter.is_constexpr
            or value is None
            or (special and type(value) is int and value == 1)
        ):
            types[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        types[parameter.name] = mangle_type(value)
        number = value.storage_offset() * value.itemsize if isinstance(value, Tensor) else value
        if special and number % 16 == 0:
            attributes[place,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, types, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", card // 10, 32), options)
