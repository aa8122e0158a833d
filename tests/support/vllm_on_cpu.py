"""Runs vLLM's loader with no GPU, and decodes the parameters that it ends with.

The config's parser, the choice of scheme, the model, the fusing and the loaders are vLLM's. Only
the choice of a GPU kernel is replaced, with its repacking, and so is the Hadamard kernel.
"""

import contextlib
import importlib
import os
import pkgutil
import re
from unittest import mock

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
}

import ml_dtypes
import numpy as np
import scipy.linalg
import torch
from vllm import _custom_ops, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.quantization import compressed_tensors as scheme_package
from vllm.model_executor.model_loader import base_loader, default_loader, get_model
from vllm.model_executor.models import registry
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

KERNEL_CHOOSER = re.compile(r"init_\w+_linear_kernel|choose_mp_linear_kernel")
BACKEND_CHOOSER = re.compile(r"select_\w+_moe_backend")
# vLLM makes these for all NVFP4 experts, and reads them only if the inputs are quantized.
UNUSED = "w13_input_global_scale", "w2_input_global_scale"


def modules_that_choose_kernels():
    prefix = f"{scheme_package.__name__}."
    for module in pkgutil.walk_packages(scheme_package.__path__, prefix):
        if "flydsl" not in module.name:  # It is for AMD's GPUs.
            yield importlib.import_module(module.name)
    for name in "fused_moe.unquantized_fused_moe_method", "quantization.mxfp4":
        yield importlib.import_module(f"vllm.model_executor.layers.{name}")


def any_backend(chooser):
    """Returns a stand-in that gives a backend with which the weights keep their stored layout."""
    enums = [value for key, value in chooser.__globals__.items() if key.endswith("Backend")]
    members = {
        name: member for e in enums for name, member in getattr(e, "__members__", {}).items()
    }
    backend = members.get("EMULATION") or members.get("TRITON")
    if "wna16" in chooser.__name__:  # As on an NVIDIA GPU. No other has a scale for each row.
        backend = members["MARLIN"]
    return lambda *_, **__: (backend, None)


def hadacore(x, inplace):
    """vLLM's GPU kernel for the orthonormal transform by Sylvester's matrix."""
    size = x.shape[-1]
    return x @ torch.from_numpy(scipy.linalg.hadamard(size) / size**0.5).to(x.dtype)


@contextlib.contextmanager
def without_gpu_kernels(rendezvous):
    replacements = [
        (registry, "_run_in_subprocess", lambda function: function()),
        (torch.accelerator, "empty_cache", lambda: None),
        (base_loader, "process_weights_after_loading", lambda *_, **__: None),
        (default_loader, "_CONFIG_BUILT_PARAMS", default_loader._CONFIG_BUILT_PARAMS + UNUSED),
        (CPUAttentionBackend, "supports_kv_cache_dtype", classmethod(lambda cls, dtype: True)),
        (activation.NewGELU, "__init__", torch.nn.Module.__init__),  # It looks up a native kernel.
        (_custom_ops, "hadacore_transform", hadacore),
    ]
    for module in modules_that_choose_kernels():
        for name, value in vars(module).items():
            if KERNEL_CHOOSER.fullmatch(name):
                kernel = mock.MagicMock(__name__="kernel")
                kernel.input_quant_key.return_value = None
                replacements.append((module, name, mock.Mock(return_value=kernel)))
            elif BACKEND_CHOOSER.fullmatch(name):
                replacements.append((module, name, any_backend(value)))

    def load(folder):
        """It raises if any parameter is left unfilled, which vLLM does not check by default."""
        config = EngineArgs(
            model=str(folder),
            dtype="bfloat16",
            enforce_eager=True,
            max_model_len=64,
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            use_tqdm_on_load=False,
            compilation_config={"custom_ops": ["none"]},
            model_loader_extra_config={"enable_weights_track": True},
        ).create_engine_config()
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
            distributed.destroy_model_parallel()
            distributed.ensure_model_parallel_initialized(1, 1)
            return get_model(vllm_config=config)

    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield load


def levels_of(codes, columns):
    if codes.dtype == torch.uint8:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).numpy()
        return torch.from_numpy(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    if codes.dtype == torch.int32:
        bits = 32 * codes.shape[1] // columns
        fields = codes[..., None] >> torch.arange(0, 32, bits) & (2**bits - 1)
        return fields.flatten(-2).float() - 2 ** (bits - 1)
    return codes.float()


def spread(scale, shape):
    """Gives each value its scale. A vector has one for each of some equal runs of rows."""
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    scale = scale.reshape(-1, 1) if scale.dim() < 2 else scale
    for axis, size in enumerate(shape):
        scale = scale.repeat_interleave(size // scale.shape[axis], axis)
    return scale


def matrix_of(layer, shape, prefix="", expert=None):
    """Returns the values of a layer's weight, or of one expert's."""

    def parameter(name):
        stored = getattr(layer, prefix + name, None)
        if stored is None:
            return None
        return stored.data if expert is None else stored.data[expert]

    codes = (
        parameter("weight") if parameter("weight_packed") is None else parameter("weight_packed")
    )
    values = levels_of(codes, shape[1])
    if (scale := parameter("weight_scale")) is not None:
        values = values * spread(scale, shape)
    if (divisors := parameter("weight_global_scale")) is not None:
        values = values / divisors.flatten()[0]  # Its kernels take one for all the fused parts.
    return values
