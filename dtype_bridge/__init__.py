"""Exact dtype mapping, FP8/FP4 quantization and cuDNN graphs for torch tensors."""

import importlib as _importlib
import os as _os
import sys as _sys
import typing as _typing

# Started from the checkout, Python finds these sources first, and the extension is not among them.
for _entry in _sys.path:
    _folder = _os.path.abspath(_os.path.join(_entry, __name__))
    if _folder not in __path__ and _os.path.isdir(_os.path.join(_folder, "include")):
        __path__.append(_folder)

from dtype_bridge.dtypes.errors import (  # noqa: E402
    ArgumentError,
    DTypeBridgeError,
    MissingLibraryError,
    NoEquivalentError,
    UnknownTypeError,
    UnsupportedGraphError,
)
from dtype_bridge.dtypes.formats import DataType  # noqa: E402
from dtype_bridge.dtypes.native import get_include  # noqa: E402
from dtype_bridge.dtypes.registry import (  # noqa: E402
    data_type,
    info,
    is_available,
    library_type,
    register_library,
)
from dtype_bridge.dtypes.version import __version__ as __version__  # noqa: E402

if _typing.TYPE_CHECKING:
    from dtype_bridge.graphs.custom.building import cudnn_conv, cudnn_matmul
    from dtype_bridge.graphs.custom.outputs import cudnn_output
    from dtype_bridge.graphs.custom.record import pygraph
    from dtype_bridge.graphs.custom.running import check
    from dtype_bridge.graphs.custom.running import compile as compile
    from dtype_bridge.graphs.functional import (
        attention,
        conv,
        conv_graph,
        conv_transpose,
        gated_linear,
        graph,
        grouped_linear,
        layer_norm,
        linear,
        matmul,
        matmul_graph,
        rms_norm,
    )
    from dtype_bridge.graphs.graph import Graph
    from dtype_bridge.graphs.runtime.cache import cache_info, clear_cache
    from dtype_bridge.graphs.runtime.selection import EmulationWarning
    from dtype_bridge.graphs.support import Support
    from dtype_bridge.tensors.caches.writing import write_cache
    from dtype_bridge.tensors.casts import cast, decode, encode, pack, unpack
    from dtype_bridge.tensors.interop.arrays import from_numpy, to_numpy
    from dtype_bridge.tensors.interop.cute import cute_tensor
    from dtype_bridge.tensors.interop.cute_gemm import cute_gemm_args
    from dtype_bridge.tensors.interop.scaled_mm import scaled_mm_args
    from dtype_bridge.tensors.interop.tensor_spec import TensorSpec, cudnn_tensor, describe
    from dtype_bridge.tensors.interop.torchao import from_torchao, to_torchao
    from dtype_bridge.tensors.interop.triton import triton_operand
    from dtype_bridge.tensors.quantization import quantize
    from dtype_bridge.tensors.quantized import QuantizedTensor, dequantize
    from dtype_bridge.tensors.rounding.hadamard import hadamard
    from dtype_bridge.tensors.schemes import Scheme
    from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales
    from dtype_bridge.tensors.views.joining import cat, stack

# `compile` is public too, but `import *` must not hide the builtin.
__all__ = [
    "ArgumentError",
    "DTypeBridgeError",
    "DataType",
    "EmulationWarning",
    "Graph",
    "MissingLibraryError",
    "NoEquivalentError",
    "QuantizedTensor",
    "Scheme",
    "Support",
    "TensorSpec",
    "UnknownTypeError",
    "UnsupportedGraphError",
    "attention",
    "cache_info",
    "cast",
    "cat",
    "check",
    "clear_cache",
    "conv",
    "conv_graph",
    "conv_transpose",
    "cudnn_conv", "cudnn_matmul", "cudnn_output",
    "cudnn_tensor",
    "cute_gemm_args",
    "cute_tensor",
    "data_type",
    "decode",
    "dequantize",
    "describe",
    "encode",
    "from_numpy",
    "from_torchao",
    "gated_linear",
    "get_include",
    "graph",
    "grouped_linear",
    "hadamard",
    "info",
    "is_available",
    "layer_norm",
    "library_type",
    "linear",
    "matmul",
    "matmul_graph",
    "pack",
    "pygraph",
    "quantize",
    "register_library",
    "rms_norm",
    "scaled_mm_args",
    "stack",
    "swizzle_scales",
    "to_numpy",
    "to_torchao",
    "triton_operand",
    "unpack",
    "unswizzle_scales",
    "write_cache",
]  # fmt: skip

# These need torch, so they load on first use.
_LAZY = {
    "tensors.casts": "cast decode encode pack unpack",
    "tensors.interop.arrays": "from_numpy to_numpy",
    "tensors.interop.cute": "cute_tensor",
    "tensors.interop.cute_gemm": "cute_gemm_args",
    "tensors.interop.triton": "triton_operand",
    "tensors.interop.scaled_mm": "scaled_mm_args",
    "tensors.interop.torchao": "from_torchao to_torchao",
    "tensors.views.joining": "cat stack",
    "tensors.quantization": "quantize",
    "tensors.quantized": "QuantizedTensor dequantize",
    "tensors.rounding.hadamard": "hadamard",
    "tensors.caches.writing": "write_cache",
    "tensors.schemes": "Scheme",
    "tensors.interop.tensor_spec": "TensorSpec cudnn_tensor describe",
    "tensors.swizzle": "swizzle_scales unswizzle_scales",
    "graphs.runtime.cache": "cache_info clear_cache",
    "graphs.custom.building": "cudnn_conv cudnn_matmul",
    "graphs.custom.outputs": "cudnn_output",
    "graphs.custom.record": "pygraph",
    "graphs.custom.running": "check compile",
    "graphs.graph": "Graph",
    "graphs.support": "Support",
    "graphs.functional": "attention conv conv_graph conv_transpose gated_linear graph "
    "grouped_linear layer_norm linear matmul matmul_graph rms_norm",
    "graphs.runtime.selection": "EmulationWarning",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("models", "checkpoints", "testing", "training"):
            return _importlib.import_module(f"{__name__}.{name}")
        for module, names in _LAZY.items():
            if name in names.split():
                globals()[name] = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "compile"]


# `torch.load` takes only the classes that were declared to it, and this import declares ours.
if hasattr(_sys.modules.get("torch"), "serialization"):
    _importlib.import_module("dtype_bridge.tensors.quantized")
