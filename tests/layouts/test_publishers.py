"""Each quant_method goes to its own reader."""

import pytest

from dtype_bridge import ArgumentError, Scheme
from dtype_bridge.layouts.publishers import read_quantization
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    ("block", "method", "scheme"),
    [
        ({"quant_method": "fp8"}, "fp8", PRESETS["fp8"]),
        ({"quant_method": "mxfp8"}, "fp8", PRESETS["mxfp8"]),
        ({"quant_method": "mxfp4"}, "mxfp4", None),
        (
            {"config_groups": {"a": {"targets": "Linear", "weights": {"type": "int"}}}},
            "compressed-tensors",
            PRESETS["int8"],
        ),
        ({"quant_algo": "NVFP4"}, "modelopt", PRESETS["nvfp4"]),
        *[
            ({"quant_method": name}, name, Scheme("uint4", 128, zero_point=True))
            for name in ("gptq", "awq", "auto-round")
        ],
        ({"quant_method": "torchao"}, "torchao", None),
    ],
)
def test_each_method_gives_a_linear_its_scheme(block, method, scheme):
    config = read_quantization({"quantization_config": block})
    assert (config.method, config.text_only, config.kv_cache) == (method, False, None)
    assert config.choose(["fc"], ["Linear"]).scheme == scheme


@pytest.mark.parametrize("key", ["kv_cache_scheme", "kv_cache_quant_algo"])
def test_the_kv_cache_and_the_blocks_place_are_recorded(key):
    block = {"quant_method": "fp8", key: "FP8"}
    config = read_quantization({"text_config": {"quantization_config": block}})
    assert (config.kv_cache, config.text_only) == ("FP8", True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "has no quantization_config"),
        ({"quant_method": "hqq"}, "'hqq' is not supported. These are: fp8, mxfp8"),
        ({"quant_method": "gptq", "bits": 3}, "^The gptq config: Integers of"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused(config, message):
    with pytest.raises(ArgumentError, match=message):
        read_quantization(config)
