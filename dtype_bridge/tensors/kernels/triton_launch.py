"""Launches a Triton kernel, or compiles it for a card that is not here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type


def capability_of(device: torch.device) -> int:
    """900 for an H100, and 0 for any device that is not an NVIDIA card."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 100 * major + 10 * minor


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: Sequence[Any]
    options: dict[str, Any]

    def run(self) -> None:
        """On the device of the first argument."""
        with torch.cuda.device(self.arguments[0].get_device()):
            self.kernel[self.grid](*self.arguments, **self.options)

    def compile_for(self, capability: int) -> Any:
        """Specialised on the arguments as `run` would."""
        types, constants, attributes = {}, {}, {}
        pairs = zip(self.kernel.params, self.arguments, strict=True)
        for place, (parameter, value) in enumerate(pairs):
            special = not parameter.do_not_specialize
            is_one = special and type(value) is int and value == 1
            if parameter.is_constexpr or value is None or is_one:
                types[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            types[parameter.name] = mangle_type(value)
            number = value.storage_offset() * value.itemsize if isinstance(value, Tensor) else value
            if special and number % 16 == 0:
                attributes[place,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(self.kernel, types, constants, attributes)
        return triton.compile(source, GPUTarget("cuda", capability // 10, 32), self.options)
