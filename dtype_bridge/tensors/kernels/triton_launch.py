"""Launches a Triton kernel, or compiles it for a card that is not here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from dtype_bridge.dtypes.errors import UnsupportedGraphError
from dtype_bridge.tensors.kernels.failures import cause_of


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
        try:
            return triton.compile(source, GPUTarget("cuda", capability // 10, 32), self.options)
        except Exception as error:
            raise UnsupportedGraphError(
                f"Triton could not compile `{self.kernel.__name__}`: {cause_of(error)}."
            ) from error
