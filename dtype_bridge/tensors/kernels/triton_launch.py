"""Launches a Triton kernel, or compiles it for a GPU that is not here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dtype_bridge._compat.triton import compile_for
from dtype_bridge.dtypes.errors import UnsupportedGraphError
from dtype_bridge.tensors.kernels.failures import cause_of


class Launch(NamedTuple):
    """A call of a Triton kernel that has not been made yet."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: Sequence[Any]
    options: dict[str, Any]

    def run(self) -> Any:
        """Runs on the first argument's device. Returns the compiled kernel, if there is one."""
        with torch.cuda.device(self.arguments[0].get_device()):
            return self.kernel[self.grid](*self.arguments, **self.options)

    def compile_for(self, capability: int) -> Any:
        """Returns the kernel for such a GPU, specialised on the arguments as `run` would.

        Raises UnsupportedGraphError if Triton cannot compile it.
        """
        try:
            return compile_for(self.kernel, self.arguments, self.options, capability)
        except Exception as error:
            raise UnsupportedGraphError(
                f"Triton could not compile `{self.kernel.__name__}`: {cause_of(error)}."
            ) from error
