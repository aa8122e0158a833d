"""DeepSeek's FP8 and MXFP4, which are also transformers' "fp8". weight_scale_inv multiplies.

`declared` is the scheme that the config gives a weight, if any. A config's `block` is a JSON
object, such as its "quantization_config". `setting` reads the first of some keys that is set, with
a check of its type, and `word` reads one as a lower-case string, or "". A config's rule picks each
layer's schemes, from the names that the layer goes by and those of its classes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.layouts import modelopt
from dtype_bridge.layouts.config import (
    Block,
    HfQuantization,
    LayerConfig,
    for_linears,
    setting,
    word,
)
from dtype_bridge.layouts.stored import RawTensors
from dtype_bridge.layouts.weight_layout import (
    FP8,
    USUAL_TILE,
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.storage import FP4_PAIRS, WIDE_FLOATS, as_bytes, ceil_div

INPUT_SCALE = "activation_scale"
_CODES = *FP8, torch.int8, FP4_PAIRS


def _read(declared: Scheme | None, data: Tensor, scale: Tensor) -> QuantizedTensor:
    """Reads FP8, or MXFP4, whose pairs of codes are stored as int8 or as torch's FP4."""
    if data.dtype in FP8:
        return quantized_from(declared, data, scale)
    if scale.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise CheckpointError(f"{data.dtype} codes with {scale.dtype} scales are no known layout.")
    return quantized_from(PRESETS["mxfp4"], as_bytes(data), scale)


def _read_stack(declared: Scheme | None, data: Tensor, scale: Tensor) -> QuantizedTensor:
    """Reads experts [E, N, K], with a scale for each block, each expert, or each gate and up.

    The number of scales tells which. Whatever is no stack of FP8 with float scales, such as MXFP4,
    is read as a matrix would be.
    """
    is_stack = data.dim() == 3 and data.numel() > 0
    is_fp8_with_float_scales = data.dtype in FP8 and scale.dtype in WIDE_FLOATS
    if not (is_stack and is_fp8_with_float_scales):
        return _read(declared, data, scale)
    experts, rows, columns = data.shape
    tile = declared.block if declared and len(declared.block) == 2 else USUAL_TILE
    tile_rows, tile_columns = tile
    tile_grid = experts, ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    if scale.shape == tile_grid:
        return _read(Scheme(data.dtype, tile), data, scale)
    if scale.numel() == experts:
        # The dtype stands for the scheme with no blocks, so each expert has one scale.
        return QuantizedTensor(data, scale.float().reshape(experts), data.dtype)
    is_by_gate_and_up = scale.numel() == 2 * experts and rows % 2 == 0
    if is_by_gate_and_up:  # The first half of an expert's rows is its gate, and the rest its up.
        row_scales = scale.reshape(experts, 2, 1).repeat_interleave(rows // 2, dim=1)
        return quantized_from(None, data, row_scales)  # None: the config's block does not apply.
    return _read(declared, data, scale)


def weights(shards: RawTensors, config: HfQuantization | None) -> Iterator[Weight]:
    """Yields the matrices, whose scales go by either of two names, and the stacks of experts."""
    return weights_in(
        shards.headers,
        WeightLayout(("weight", "weight_scale_inv"), _CODES, _read),
        WeightLayout(("weight", "scale"), _CODES, _read),
        WeightLayout(("_proj", "_proj_scale_inv"), _CODES, _read_stack, leaf="_proj"),
    )


def _dense_config(block: Block, element: str) -> LayerConfig:
    """Returns the schemes of a Linear and of its input, with MXFP8's or FP8's defaults."""
    is_mx = word(block, "quant_method") == "mxfp8"
    usual_block = (1, 32) if is_mx else ()  # () is one scale for the whole tensor.
    usual_scale = "e8m0" if is_mx else "float32"
    weight_block = setting(block, list | tuple, "weight_block_size") or usual_block
    scale_fmt = word(block, "scale_fmt") or usual_scale
    scale = {"float": "float32", "ue8m0": "e8m0"}.get(scale_fmt, scale_fmt)  # Our name for it.
    static = word(block, "activation_scheme") == "static"
    # A static input has one scale. A dynamic one has groups as wide as the weight's blocks.
    activations = Scheme(element) if static else Scheme(element, weight_block[-1:], scale)
    return LayerConfig(Scheme(element, weight_block, scale), activations, static)


def read_config(block: Block) -> HfQuantization:
    """Returns the rule of an "fp8" or "mxfp8" config. Experts may have their own scheme."""
    element = word(block, "fmt") or "e4m3"
    expert_dtype = word(block, "expert_dtype")
    if expert_dtype not in ("", "fp8", "fp4"):
        raise ArgumentError(f"fp8 with expert_dtype={block['expert_dtype']!r} is not supported.")
    dense = _dense_config(block, element)
    expert_algorithm = word(block, "moe_quant_algo")
    if expert_algorithm:  # ModelOpt converted the experts afterwards.
        experts = modelopt.choice_for({"quant_algo": expert_algorithm})
    elif expert_dtype == "fp4":
        experts = dense._replace(scheme=PRESETS["mxfp4"])
    else:
        experts = dense
    # `dense` goes to each Linear and `experts` to each expert, unless the config skips it.
    return for_linears("fp8", block, dense, experts)
