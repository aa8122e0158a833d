"""The table of publishers. A new layout is one file, and its rows here."""

from dtype_bridge.dtypes.errors import ArgumentError, naming
from dtype_bridge.layouts import (
    awq,
    comfyui,
    compressed_tensors,
    deepseek,
    gpt_oss,
    gptq,
    modelopt,
    torchao,
)
from dtype_bridge.layouts.config import NESTED, HfQuantization, find_block, method_of

# Each has `weights(shards, config)`, and the first to find a weight reads it. ComfyUI's names are
# ModelOpt's, and ModelOpt's FP8 has those of compressed-tensors.
PUBLISHERS = comfyui, modelopt, compressed_tensors, deepseek, gpt_oss, gptq, awq, torchao

# The suffixes under which a layer's static input scale is stored. The first that is there counts.
INPUT_SCALES = (
    compressed_tensors.INPUT_DIVISOR,
    compressed_tensors.INPUT_SCALE,  # ModelOpt's too.
    deepseek.INPUT_SCALE,
    comfyui.INPUT_SCALE,
)

# A config's quant_method -> what reads it.
_METHODS = {
    "fp8": deepseek.read_config,
    "mxfp8": deepseek.read_config,
    "mxfp4": gpt_oss.read_config,
    "compressed-tensors": compressed_tensors.read_config,
    "modelopt": modelopt.read_config,
    "gptq": gptq.read_config,
    "awq": gptq.read_config,
    "auto-round": gptq.read_config,
    "torchao": torchao.read_config,
}


def read_quantization(config: object) -> HfQuantization:
    """Returns the rule of a config, which is a folder, file, dict or transformers object.

    Raises if the config has no quantization block, or one that is not supported.

    The rule picks each layer's schemes. The quantization block is the JSON object that describes
    them, such as "quantization_config".
    """
    block = find_block(config)
    if block is None:
        raise ArgumentError("The config has no quantization_config.")
    method = method_of(block)
    if method not in _METHODS:
        raise ArgumentError(
            f"quant_method {block.get('quant_method')!r} is not supported. "
            f"These are: {', '.join(_METHODS)}."
        )
    with naming(f"The {method} config"):
        quantization = _METHODS[method](block)
    kv_cache = block.get("kv_cache_scheme") or block.get("kv_cache_quant_algo")
    # `find_block` sets NESTED if the block was in text_config, and so covers only the text model.
    return quantization._replace(kv_cache=kv_cache, text_only=bool(block.get(NESTED)))
