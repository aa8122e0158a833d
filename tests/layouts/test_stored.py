"""Stored values, and whether they fit a narrower dtype."""

import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts.stored import Header, check_fits, dequantized, meta_tensor


def test_a_headers_bytes_are_those_of_its_tensor():
    header = Header(Path("a"), torch.float32, (3, 5))
    assert (header.nbytes, header.from_end) == (60, 0)


def test_only_a_quantized_tensor_is_dequantized():
    plain = torch.tensor([[127.0, -3.0]])
    assert dequantized(plain, torch.float16) is plain
    assert_close(dequantized(db.quantize(plain, "int8"), torch.float16), plain.half())


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (torch.tensor([65519.0, math.inf, -math.inf, math.nan]), torch.float16),
        (torch.tensor([3.4e38]), torch.bfloat16),
        (torch.tensor([10**6]), torch.float16),
        (torch.tensor([1e6]), torch.int8),
        (torch.ones(0), torch.float16),
    ],
)
def test_values_that_round_to_finite_ones_or_were_not_finite_fit(value, dtype):
    assert check_fits("w", value, dtype) is None


@pytest.mark.parametrize(
    ("value", "dtype", "shown"),
    [
        (torch.tensor([1.0, -65520.0, math.nan]), torch.float16, "65520"),
        (torch.tensor([65536.0]).bfloat16(), torch.float16, "65536"),
        (
            db.quantize(torch.tensor([127000.0]), "int8")._with(dtype=torch.float16),
            torch.float16,
            "127000",
        ),
    ],
)
def test_a_finite_value_that_overflows_is_named(value, dtype, shown):
    with pytest.raises(CheckpointError, match=f"w holds {shown}, which overflows torch.float16"):
        check_fits("w", value, dtype)


def test_a_meta_tensor_has_a_shape_and_a_dtype_and_no_values():
    tensor = meta_tensor([3, 5], torch.int16)
    assert (tensor.shape, tensor.dtype, tensor.is_meta) == ((3, 5), torch.int16, True)
