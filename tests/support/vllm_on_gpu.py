"""Builds checkpoints' models with vLLM as on a given GPU, and reports the kernels that it chooses.

It is run as a program, once for each GPU, as vLLM remembers the capability. Every choice is vLLM's.
What is replaced is the GPU's description, the native modules, attention, and the test of whether
FlashInfer and DeepGEMM are installed, which they are wherever vLLM is.

    python vllm_on_gpu.py CAPABILITY < cases.json > results.json
"""

import json
import os
import sys
import types
from unittest import mock

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}

import torch

CAPABILITY = int(sys.argv[1])
# The lowest capability of each family of native kernels, as vLLM's C++ answers.
NATIVE_KERNELS = {
    "cutlass_scaled_mm_supports_fp4": 100,
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "mxfp4_experts_quant_supported": 100,
}


def pose_as_gpu():
    major, minor = divmod(CAPABILITY, 10)
    properties = types.SimpleNamespace(
        name="GPU", major=major, minor=minor, total_memory=80 << 30, multi_processor_count=128
    )
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.cuda.get_device_name = lambda device=None: properties.name
    torch.cuda.get_device_properties = lambda device=None: properties
    for name in "vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch":
        sys.modules[name] = types.ModuleType(name)
    sys.modules["vllm.vllm_flash_attn"] = mock.MagicMock()
    torch.ops._C = mock.MagicMock()
    torch.library.register_fake = lambda *_, **__: lambda function: function
    for name, lowest in NATIVE_KERNELS.items():
        setattr(torch.ops._C, name, lambda capability, lowest=lowest: capability >= lowest)

    from humming.utils import device as humming_device

    described = types.SimpleNamespace(
        sm_version=CAPABILITY, sm_major=major, sm_minor=minor, is_ppu=False, name=properties.name
    )
    humming_device._extension = types.SimpleNamespace(_DeviceInfo=lambda index: described)

    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Platform(NonNvmlCudaPlatform):
        device_count = classmethod(lambda cls: 8)
        num_compute_units = classmethod(lambda cls, device_id=0: properties.multi_processor_count)

    platforms._current_platform = Platform()

    from vllm.utils import flashinfer, import_utils

    for name in vars(flashinfer):
        if name.startswith("has_flashinfer"):
            setattr(flashinfer, name, lambda *_: True)
    import_utils.has_deep_gemm = lambda: True


pose_as_gpu()

# ruff: noqa: E402
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype


def group_of(size):
    return mock.Mock(
        world_size=size,
        rank=0,
        rank_in_group=0,
        is_first_rank=True,
        is_last_rank=True,
        device_group=mock.Mock(size=lambda: size, rank=lambda: 0),
    )


def build(folder, tensor_parallel=1, **options):
    config = EngineArgs(
        model=folder,
        enforce_eager=True,
        max_model_len=64,
        skip_tokenizer_init=True,
        tensor_parallel_size=tensor_parallel,
        compilation_config={"custom_ops": ["none"]},
        **options,
    ).create_engine_config()
    config.device_config.device = torch.device("meta")
    for name in "_TP", "_EP":
        setattr(parallel_state, name, group_of(tensor_parallel))
    for name in "_PP", "_DP", "_DCP", "_PCP":
        setattr(parallel_state, name, group_of(1))
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
    ):
        return initialize_model(config)


def inputs_of(kernel):
    """Returns vLLM's own word for how a dense layer's kernel quantizes its inputs, or None."""
    asked = getattr(getattr(kernel, "config", None), "activation_quant_key", None)
    executed = asked and kernel.executed_activation_key(asked)
    return executed and str(executed)


def kernels_of(model):
    """Returns the class of each quantized layer's kernel, and what that does to its inputs."""
    kernels = set()
    for layer in model.modules():
        chooser = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        if chooser is None or "Unquantized" in type(chooser).__name__:
            continue
        for value in vars(chooser).values():
            if isinstance(value, type) and "Experts" in value.__name__:
                kernels.add((value.__name__, None))
            elif type(value).__name__.endswith("Kernel"):
                kernels.add((type(value).__name__, inputs_of(value)))
    return dict(kernels)


def result_of(case):
    try:
        return {"kernels": kernels_of(build(**case))}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    registry._run_in_subprocess = lambda function: function()
    Attention.__init__ = lambda self, *_, **__: torch.nn.Module.__init__(self)
    json.dump(list(map(result_of, json.load(sys.stdin))), sys.stdout)
