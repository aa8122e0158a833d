"""The scales, dtypes and axes with which a layer takes its input."""

import pytest
import torch
from converted_models import (
    entry,
    hadamard_matrix,
)
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge.models.layers import activations
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize("as_given", [tuple, torch.tensor])
@pytest.mark.parametrize(
    ("scheme", "span", "expected"),
    [
        ("int8", (-254.0, 3.0), {"scale": 2}),
        ("uint8", (-100.0, 410.0), {"scale": 2, "zero_point": 50}),
        ("nvfp4", (-1.0, 3 * 6 * 448.0), {"global_scale": 3}),
    ],
)
def test_a_range_gives_the_one_scale_that_covers_it(scheme, span, expected, as_given):
    fixed = activations.fixed_scales(PRESETS[scheme], as_given(span))
    assert {keyword: scale.item() for keyword, scale in fixed.items()} == expected


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [
        ("cpu", torch.float32, torch.float16),
        ("cpu", torch.float64, None),
        ("meta", torch.float32, None),
    ],
)
def test_autocast_acts_on_real_tensors_below_float64(device, dtype, expected):
    x = torch.ones(3, device=device, dtype=dtype)
    assert activations.autocast_dtype(x) is None
    with torch.autocast("cpu", torch.float16):
        assert activations.autocast_dtype(x) == expected


def test_the_plans_dtype_is_only_for_computing_and_autocast_wins_over_it():
    x, in_bfloat16 = torch.ones(3), entry(compute=torch.bfloat16)
    assert activations.compute_and_output_dtypes(entry(), x) == (torch.float32, torch.float32)
    assert activations.compute_and_output_dtypes(in_bfloat16, x) == (torch.bfloat16, torch.float32)
    with torch.autocast("cpu", torch.float16):
        assert activations.compute_and_output_dtypes(in_bfloat16, x) == (
            torch.float16,
            torch.float16,
        )


def test_an_input_of_integers_is_refused():
    with pytest.raises(db.ArgumentError, match="fc takes floating inputs, not torch.int64"):
        activations.compute_and_output_dtypes(entry(), torch.arange(3))


@pytest.mark.parametrize(
    ("scheme", "shape", "batch_dims", "axis", "swizzled"),
    [
        ("nvfp4", (6, 32), 0, -1, True),
        ("int8_row", (6, 32), 0, -1, False),
        ("fp8", (6, 32), 0, -1, False),
        ("nvfp4", (6, 32, 3), 0, -2, False),
        ("nvfp4", (6, 32, 3, 3), 0, -3, False),
        ("int8_row", (6, 32, 3, 3), 0, (-3, -2, -1), False),
        ("int8", (6, 32, 3, 3, 3), 0, -4, False),
        ("nvfp4", (5, 6, 32), 1, -1, False),
        ("nvfp4", (5, 6, 32, 3), 1, -2, False),
    ],
)
def test_blocks_run_along_channels_and_a_row_is_a_token_or_an_image(
    scheme, shape, batch_dims, axis, swizzled
):
    how = activations.input_format(entry(shape=shape, activations=scheme, batch_dims=batch_dims))
    assert how == (PRESETS[scheme], axis, swizzled)


def test_a_rotation_multiplies_by_the_hadamard_matrix():
    x = torch.randn(8, 3, 8)
    assert activations.rotated(x, None) is x
    assert_close(activations.rotated(x, 8), x @ hadamard_matrix(8))
    assert_close(activations.rotated(x, 8, 0), torch.tensordot(hadamard_matrix(8), x, 1))


def test_only_a_quantized_operand_is_dequantized():
    x = torch.tensor([127.0, -3.0])
    assert activations.dequantized(x) is x
    assert torch.equal(activations.dequantized(db.quantize(x, "int8")), x)
