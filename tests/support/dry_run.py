"""Sends whole calls down the GPU path with no GPU. CPU tensors stand for the GPU's.

Routing, staging, lowering, compiling and the first-use check are all real. Only the launch is not:
Triton's kernels and cuDNN's graphs are compiled for the GPU and then interpreted, and torch's CUDA
products have stand-ins.
"""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import cudnn_launch
import torch
import triton
import triton_interpreter
from cudnn import _device as cudnn_device
from torch.nn import functional
from torch.torch_version import TorchVersion
from torch_on_gpu import TorchOnGpu
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.routes.cudnn import launch as real_launch
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.kernels import gpu as triton_backend
from dtype_bridge.tensors.kernels.triton_launch import Launch

GPUS = gpus.GPU_NAMES


@dataclass
class Launches:
    """What a dry run would have launched, the first-use checks included."""

    triton: list = field(default_factory=list)  # Compiled kernels.
    cudnn: list = field(default_factory=list)  # Plans, each with its buffers by uid.
    scaled_mm: list = field(default_factory=list)  # Keyword arguments.


def compile_as_a_launch_does(launch, gpu):
    """Through Triton's own binding of arguments, its hooks and its cache."""
    driver = SimpleNamespace(
        get_current_device=lambda: gpu.capability,  # Triton keeps its kernels apart by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability // 10, 32),
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        kernel = launch.kernel.run(*launch.arguments, grid=None, warmup=True, **launch.options)
    if kernel.metadata.shared > gpu.shared_memory:
        raise OutOfResources(kernel.metadata.shared, gpu.shared_memory, "shared memory")
    assert min(launch.grid) > 0 and max(launch.grid[1:], default=1) <= 65535, "an invalid grid"
    return kernel


# Which conversion instructions have passed their check, for each compute capability.
_conversions = defaultdict(dict)


@contextlib.contextmanager
def triton_on(device, capability=800):
    """Sends quantizing to Triton. For "cpu", its kernels are interpreted and not compiled."""
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            replacements = {"_conversions": _conversions[capability], "_failures": {}}
            replacements["capability_of"] = lambda device: capability
            stack.enter_context(mock.patch.multiple(triton_backend, **replacements))
            stack.enter_context(mock.patch.object(Launch, "run", triton_interpreter.interpret))
            stack.enter_context(backends.using(triton_backend))
        yield


@contextlib.contextmanager
def torch_on(name, version=None):
    """Replaces torch's CUDA-only products. Yields a list of the arguments of each `scaled_mm`."""
    version = TorchVersion(version or torch.__version__)
    cuda, calls = TorchOnGpu(gpus.find_gpu(name).capability, version), []

    def scaled_mm(**arguments):
        calls.append(arguments)
        return cuda.scaled_mm(**arguments)

    with (
        mock.patch.multiple(
            functional, scaled_mm=scaled_mm, scaled_grouped_mm=cuda.scaled_grouped_mm
        ),
        mock.patch.multiple(torch, _int_mm=cuda.int_mm, mm=cuda.mm, __version__=version),
    ):
        yield calls


@contextlib.contextmanager
def seen_by_cudnn_frontend(name):
    """The frontend adds engines and bars plans by the GPU that it finds. It now finds this one."""
    gpu = gpus.find_gpu(name)
    cudnn_device.device_info.cache_clear()
    vars(cudnn_device.device_info(0)).update(
        device_name=name,
        compute_capability=divmod(gpu.capability // 10, 10),
        sm_count=gpu.processors,
        shared_memory_per_block_optin=gpu.shared_memory,
        shared_memory_per_multiprocessor=gpu.shared_memory + 1024,
        oversized_shared_memory_per_block=0,
        l2_cache_bytes=50 << 20,
        total_memory=80 << 30,
    )
    try:
        with (
            mock.patch("cudnn.frost.device.ambient_device", lambda: 0),
            mock.patch("cudnn._pygraph._current_stream", lambda device: 0),
        ):
            yield
    finally:
        cudnn_device.device_info.cache_clear()


@contextlib.contextmanager
def on(name, torch_version=None, compiles=True):
    """Yields the `Launches`. `torch_version` chooses the rules of another release of torch."""
    gpu, launches = gpus.find_gpu(name), Launches()

    def target_for_device(device, tf32_switch):
        return gpus.target_for(name, tf32_switch)._replace(device=device)

    def launch_triton(launch):
        if compiles:
            launches.triton.append(compile_as_a_launch_does(launch, gpu))
        triton_interpreter.interpret(launch)

    def launch_cudnn(plan, bound, workspace, overrides, real=real_launch.execute):
        if workspace.is_meta:
            return real(plan, bound, workspace, overrides)
        launches.cudnn.append((plan, bound))
        return cudnn_launch.interpret(plan, bound, workspace, overrides)

    replacements = [
        (gpus, "target_for_device", target_for_device),
        (Launch, "run", launch_triton),
        (real_launch, "execute", launch_cudnn),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(triton_on("cpu", gpu.capability))
        for owner, attribute, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, attribute, replacement))
        launches.scaled_mm = stack.enter_context(torch_on(name, torch_version))
        stack.enter_context(seen_by_cudnn_frontend(name))
        CACHE.forget()
        stack.callback(CACHE.forget)
        yield launches
