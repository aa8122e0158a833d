"""Launches one kernel for one prepared call, with little work on the host after the first time."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dtype_bridge._compat.torch import current_cuda_device
from dtype_bridge.graphs.gpus import Gpu
from dtype_bridge.graphs.routes.cost import count_launch
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.storage import as_bytes


class Launcher:
    """Launches a Triton kernel on a fixed grid, and skips Triton's dispatch after the first time.

    That is safe because a launcher serves only calls with the same dtypes, sizes and alignments.
    With `compile_for`, a launch on meta tensors compiles the kernel for that GPU.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, int, int],
        warps: int,
        stages: int,
        compile_for: Gpu | None,
        **options: bool,
    ) -> None:
        self._kernel = kernel
        self._grid = grid
        self._compile_for = compile_for
        self._options = {"num_warps": warps, "num_stages": stages, **options}
        self._relaunch: Callable[..., None] | None = None  # The compiled kernel, once it has run.
        self._device = -1  # The index of the GPU that has loaded the kernel. The CPU's is -1.

    def __call__(self, arguments: Sequence[Any]) -> None:
        """Runs the kernel on the device of the first argument, which is a tensor.

        On meta tensors it only compiles the kernel, or counts the launch.
        """
        # Every call comes this way, so the condition is written out in place.
        # It asks whether the kernel has run before, on the CPU or on the current GPU.
        if self._relaunch is not None and (
            self._device < 0 or self._device == current_cuda_device()
        ):
            self._relaunch(*arguments)  # It takes only the address of a tensor.
            return
        # The kernels take low-precision codes as uint8. Other tensors keep their dtype.
        triton_arguments = [as_bytes(x) if isinstance(x, Tensor) else x for x in arguments]
        launch = Launch(self._kernel, self._grid, triton_arguments, self._options)
        if not arguments[0].is_meta:
            compiled = launch.run()  # Triton's interpreter gives None.
            self._device = arguments[0].get_device()
            # Indexing a compiled kernel by its grid gives the function that launches it.
            self._relaunch = None if compiled is None else compiled[self._grid]
        elif self._compile_for is not None:
            launch.compile_for(self._compile_for.capability)
        else:
            count_launch()
