"""AWQ's int4: words [K, N / 8], each with its even outputs before its odd ones."""

import pytest
import torch
from checkpoint_cases import weight_values
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from files import read_layout, words_of, written
from torch.testing import assert_close

from dtype_bridge import QuantizedTensor
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts import awq
from dtype_bridge.layouts.config import HfQuantization, Packing

AWQ = HfQuantization("awq", None, packing=Packing.AWQ)


def awq_layer(stem, inputs=12):
    """Returns the tensors of a layer with 16 outputs and groups of 4, and its weight."""
    codes, zeros = torch.randint(16, (inputs, 16)), torch.randint(16, (inputs // 4, 16))
    scales = torch.rand(inputs // 4, 16)
    order = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15]
    tensors = {
        f"{stem}.qweight": words_of(codes[:, order], 4),
        f"{stem}.qzeros": words_of(zeros[:, order], 4),
        f"{stem}.scales": scales,
    }
    return tensors, ((codes - zeros.repeat_interleave(4, 0)) * scales.repeat_interleave(4, 0)).T


def test_a_word_holds_its_even_outputs_first():
    tensors, expected = awq_layer("fc")
    assert torch.equal(read_layout(awq, tensors, AWQ)["fc.weight"].dequantize(), expected)


@pytest.mark.parametrize("config", [None, HfQuantization("gptq", None, packing=Packing.GPTQ)])
def test_only_the_config_tells_awqs_tensors_from_gptqs(config):
    assert read_layout(awq, awq_layer("fc")[0], config) == {}


def test_a_divisor_goes_to_the_layer_of_its_block_that_has_as_many_inputs():
    tensors, expected = awq_layer("m.down")
    for stem, inputs in ("m.up", 8), ("m.wide", 16), ("a.down", 12), ("z.down", 12):
        tensors |= awq_layer(stem, inputs)[0]
    divisor = torch.rand(12) + 1
    tensors |= {"m.act.scales": divisor, "m.down.bias": torch.ones(12), "x.scales": torch.ones(())}
    read = read_layout(awq, tensors, AWQ)
    assert torch.equal(read.pop("m.down.weight"), expected / divisor)
    assert [type(weight) for weight in read.values()] == [QuantizedTensor] * 4


@pytest.mark.parametrize("stems", [["other.fc"], ["m.a", "m.b"]])
def test_a_divisor_with_no_one_layer_is_refused(stems):
    tensors = {"m.act.scales": torch.ones(12)}
    for stem in stems:
        tensors |= awq_layer(stem)[0]
    with pytest.raises(CheckpointError, match="m.act.scales scales an activation"):
        read_layout(awq, tensors, AWQ)


def test_two_divisors_of_one_layer_are_refused():
    tensors = awq_layer("m.fc")[0] | {f"m.{name}.scales": torch.ones(12) for name in "ab"}
    with pytest.raises(CheckpointError, match="second set of scales for m.fc.weight"):
        read_layout(awq, tensors, AWQ)


def test_awqs_scales_after_an_activation_divide_the_next_layers_columns(tmp_path):
    words, zeros = (torch.randint(-(2**31), 2**31, (n, 4), dtype=torch.int32) for n in (64, 2))
    tensors = {"m.fc.qweight": words, "m.fc.qzeros": zeros, "m.fc.scales": torch.rand(2, 32).half()}
    config, divisor = {"quant_method": "awq", "group_size": 32}, torch.rand(64) + 0.5
    expected = weight_values(written(tmp_path, tensors, config), "m.fc.weight") / divisor
    with pytest.warns(UserWarning, match="folded"):
        actual = weight_values(
            written(tmp_path, tensors | {"m.act.scales": divisor}, config), "m.fc.weight"
        )
    assert_close(actual, expected.bfloat16())


def test_awq_is_read_as_compressed_tensors_unpacks_it(tmp_path):
    words, zeros = (torch.randint(-(2**31), 2**31, (n, 4), dtype=torch.int32) for n in (64, 2))
    scales = torch.rand(2, 32).half()
    tensors = {"fc.qweight": words, "fc.qzeros": zeros, "fc.scales": scales}
    written(tmp_path, tensors, {"quant_method": "awq", "group_size": 32, "version": "GEMM"})
    codes, scale, zero = AutoAWQConverter(group_size=32)._convert_gemm_module(words, scales, zeros)
    expected = (codes.view(32, 2, 32) - zero[..., None]) * scale.float()[..., None]
    assert torch.equal(weight_values(tmp_path), expected.view(32, 64))
