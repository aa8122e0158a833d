"""One file for each publisher of quantized checkpoints. Each has `weights(shards, config)`."""

from dtype_bridge.checkpoints.publishers import (
    awq,
    comfyui,
    compressed_tensors,
    deepseek,
    gpt_oss,
    gptq,
    modelopt,
    torchao,
)

# The first to find a weight reads it. ComfyUI's names are ModelOpt's, and ModelOpt's FP8 has those
# of compressed-tensors.
PUBLISHERS = comfyui, modelopt, compressed_tensors, deepseek, gpt_oss, gptq, awq, torchao
