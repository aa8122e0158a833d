"""AWQ's int4: words [K, N / 8], each with its even outputs before its odd ones."""

import pytest
import torch
from checkpoint_cases import weight_values
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from files import written
from torch.testing import assert_close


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
