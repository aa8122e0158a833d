import numpy as np
import pytest
import torch
from mismatches import spread

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.testing import rounding
from dtype_bridge.testing.exact import reading_of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "rule"),
    [
        *[(name, None) for name in PRESETS],
        *[("mxfp4", rule) for rule in ("floor", "even", "search")],
        ("mxfp8", "floor"),
        ("nvfp4", "search"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_rounding_passes_and_a_wrong_one_does_not(scheme, rule, dtype):
    x = spread(130, 200).to(dtype)
    x[3], x[5, 7] = 0, torch.inf if PRESETS[scheme].block else 1
    q = db.quantize(x, scheme, scale_rule=rule)
    testing.assert_quantized(q, x)
    for wrong in x * 1.1, torch.zeros_like(x):
        with pytest.raises(testing.Mismatch):
            testing.assert_quantized(db.quantize(wrong, scheme), x)
    with pytest.raises(testing.Mismatch, match="nearer code"):
        testing.assert_quantized(db.quantize(x, scheme, rounding="stochastic"), x)


def test_torchaos_rounding_passes():
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    x = spread(64, 256).bfloat16()
    testing.assert_quantized(db.from_torchao(MXTensor.to_mx(x, torch.float8_e4m3fn)), x)


def test_a_tie_may_go_either_way():
    x = torch.tensor([[6.0, 2.5] * 16])  # 2.5 lies between the codes 4 and 5, which are 2 and 3.
    for code in 4, 5:
        codes = torch.full((1, 16), 7 | code << 4, dtype=torch.uint8)
        testing.assert_quantized(
            db.QuantizedTensor(codes, torch.tensor([[127]], dtype=torch.uint8), "mxfp4"), x
        )


@pytest.mark.parametrize("gain", [0.1, 1e5])
def test_a_global_scale_that_leaves_no_room_for_the_blocks_scales(gain):
    x = torch.randn(64, 256)
    q = db.quantize(x, "nvfp4", global_scale=float(x.abs().max()) / 2688 * gain)
    with pytest.raises(testing.Mismatch):
        testing.assert_quantized(q, x)


def judged(rule, q, x):
    with np.errstate(all="ignore"):
        return rule(reading_of(q), x.double().numpy()).tolist()


def test_the_nearest_value_saturates_and_counts_from_the_zero_point():
    x = torch.tensor([-40.0, -4.4, 1.4, 1.6, 800.0])
    q = db.quantize(x, "uint8", scale=3.0, zero_point=10)
    assert judged(rounding.nearest_values, q, x) == [-30, -3, 0, 3, 735]


@pytest.mark.parametrize(("zero_point", "width"), [(0, 7.5), (20, 7.5 + 60)])
@pytest.mark.parametrize(("widths", "is_wrong"), [(0.9, False), (1.1, True)])
def test_a_tie_is_as_wide_as_four_roundings_of_float32(zero_point, width, widths, is_wrong):
    q = db.quantize(torch.tensor([6.0]), "uint8", scale=3.0, zero_point=zero_point)
    x = torch.tensor([7.5 + widths * width * 2**-21], dtype=torch.float64)
    assert judged(rounding.misrounded, q, x) == [is_wrong]


def test_only_a_block_with_infinity_has_to_be_nan():
    x = torch.tensor([[1.0, 2.0, torch.inf, 4.0, 6.0]])
    scheme = db.Scheme("e4m3", 2)
    assert judged(rounding.misrounded, db.quantize(x, scheme), x) == [[False] * 5]
    finite = db.quantize(x.clamp(max=3), scheme)
    assert judged(rounding.misrounded, finite, x) == [[False, False, True, True, False]]


@pytest.mark.parametrize(
    ("scheme", "low", "fitting", "least"),
    [
        ("fp8", -1.0, 21 / 448, 1.0),
        ("int8", -1.0, 21 / 127, 255 / 256),  # As for a scale of the largest value over 127.5.
        ("uint8", -4.5, 25.5 / 255, 255 / 256),
        ("uint8", 5.0, 21 / 255, 255 / 256),
    ],
)
def test_a_float32_scale_is_from_the_fitting_one_to_twice_that(scheme, low, fitting, least):
    x = torch.tensor([low, 21.0])
    fixed = {"zero_point": 0} if scheme == "uint8" else {}
    for factor, is_wrong in (least * 0.99999, True), (least, False), (2, False), (2.00002, True):
        q = db.quantize(x, scheme, scale=fitting * factor, **fixed)
        assert judged(rounding.misscaled, q, x) == [is_wrong] * 2, factor


def is_misscaled(values, scheme, scale, **options):
    x, scales = torch.tensor([values]), torch.tensor([[scale]])
    q = db.quantize(x, scheme, scale=db.cast(scales, PRESETS[scheme].scale), **options)
    return all(judged(rounding.misscaled, q, x)[0])


@pytest.mark.parametrize(
    ("values", "scale", "is_wrong"),
    [
        ([31.9], 4.0, False),  # The specification's rule clips up to the next power of two.
        ([32.1], 4.0, True),
        ([24.1, 2.0], 8.0, False),
        ([23.9, 2.0], 8.0, True),
        ([16.0], 16.0, False),  # It is too large, but loses nothing.
        ([33.0] + [2.0] * 31, 4.0, False),  # It clips, and yet has less error.
        ([0.0], 2.0**40, False),
    ],
)
def test_a_power_of_two_is_a_usual_one_or_has_less_error(values, scale, is_wrong):
    assert is_misscaled(values, "mxfp4", scale) == is_wrong


@pytest.mark.parametrize(("largest", "is_wrong"), [(18 * 1.06, False), (18 * 1.07, True)])
def test_an_fp8_scale_may_be_rounded_down_by_half_its_step(largest, is_wrong):
    assert is_misscaled([largest], "nvfp4", 1.0, global_scale=3.0) == is_wrong


@pytest.mark.parametrize(
    ("fitting", "is_wrong"),
    [(448 * 1.12, False), (448 * 1.13, True), (2**-6, False), (0.99 * 2**-6, True), (0, False)],
)
def test_the_largest_blocks_scale_is_a_normal_number_in_each_tensor(fitting, is_wrong):
    x = torch.zeros(2, 1, 32)
    x[0, 0, 0], x[1, 0, 20] = 1.0, fitting * 6 * 3
    q = db.quantize(x, "nvfp4", batch_dims=1, global_scale=torch.tensor([3.0, 3.0]))
    assert judged(rounding.has_wrong_global_scale, q, x) == [[[False] * 32], [[is_wrong] * 32]]


def test_values_too_small_for_any_global_scale_are_forgiven():
    x = torch.full((1, 16), 1e-41)
    q = db.quantize(x, "nvfp4", global_scale=2.0**-126)
    assert judged(rounding.has_wrong_global_scale, q, x) == [[False] * 16]
