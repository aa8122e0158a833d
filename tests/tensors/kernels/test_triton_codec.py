"""The element codec in Triton, interpreted, against the codec in torch operations."""

import math

import dry_run
import kernel_probes
import ml_dtypes
import numpy as np
import ptx_interpreter
import pytest
import torch
from helpers import NARROW, WIDE, assert_same_values
from kernel_jobs import (
    interpret,
    plain_noise,
)

import dtype_bridge as db
from dtype_bridge.tensors.kernels import (
    codec,
)
from dtype_bridge.tensors.kernels.triton_codec import Codec, codec_of, conversion_for


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW)
def test_every_bfloat16_and_every_code_is_cast_as_natively(triton_device, name):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    codes = torch.arange(256, dtype=torch.uint8)

    def casts(device):
        saturations = [True, False] if db.info(name).has_nan else [True]
        encoded = [db.encode(x.to(device), name, saturate) for saturate in saturations]
        return encoded + [db.decode(codes.to(device), name, dtype) for dtype in WIDE]

    with dry_run.triton_on(triton_device):
        results = casts(triton_device)
    for actual, expected in zip(results, casts("cpu"), strict=True):
        assert_same_values(actual, expected)


def near_every_bfloat16():
    """Each tie is a bfloat16. Here too is the float32 on either side, and one at random."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    return torch.cat([bits, bits + 1, bits - 1, bits + torch.randint_like(bits, 2**16)]).view(
        torch.float32
    )


def encoded(x, codec_constants, has_nan=True, zero_point=0.0):
    codes = torch.empty(len(x), dtype=torch.int32)
    interpret(
        kernel_probes.encode, x, torch.tensor(zero_point), codes, codec_constants, has_nan, len(x)
    )
    return codes


def test_the_constants_of_three_formats():
    assert codec_of(db.info("e5m2"), saturate=False) == Codec(
        is_float=True,
        bits=8,
        sign=0x80,
        low=-57344,
        high=57344,
        shift=21,
        has_zero=True,
        zero_sign=0x80,
        lowest_normal=0x38800000,
        ceiling=0x47E00000,
        rebias=112 * 2**23,
        magnitudes=0x7F,
        max_code=0x7B,
        overflow_code=0x7C,
        infinity_code=0x7C,
        nan_code=0x7F,
        has_nan=True,
        top_exponent=15,
        half_gain=1,
        half_shift=16,
    )
    fnuz = codec_of(db.info("e4m3fnuz"))
    assert (fnuz.zero_sign, fnuz.infinity_code, fnuz.overflow_code, fnuz.half_gain) == (
        0,
        -1,
        0x7F,
        0,
    )
    assert codec_of(db.info("int4")) == (
        False,
        4,
        8,
        -8,
        7,
        23,
        True,
        0,
        0,
        0,
        0,
        0,
        0,
        0,
        -1,
        0,
        False,
        2,
        0,
        0,
    )


def test_formats_whose_special_codes_float16_shares_decode_through_it():
    names = "e4m3", "e2m1", "e3m2", "float8_e4m3", "float8_e3m4", "e8m0"
    assert [codec_of(db.info(name)).half_gain for name in names] == [2**8, 2**14, 2**12, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "bits", "first"),
    [("e4m3", 8, 890), ("e5m2", 8, 890), ("e2m3", 6, 1000), ("e3m2", 8, 1000), ("e2m1", 4, 1000)],
)
def test_a_gpus_instruction_gives_each_value_its_code_in_order(name, bits, first):
    element = db.info(name).name
    assert conversion_for(element, bits, first - 1) == ""
    ptx = conversion_for(element, bits, first)
    assert ptx == conversion_for(element, bits, 1200)
    x = np.array([0.5, -1, 1.5, -2, 3, -4, 6, 0], np.float32)
    expected = x.astype(getattr(ml_dtypes, element)).view(np.uint8)
    if bits == 4:
        (codes,) = ptx_interpreter.run(ptx, "=r,f,f,f,f,f,f,f,f", [x[::2], x[1::2]], [np.uint8], 4)
        expected = expected[::2] + 16 * expected[1::2]
    else:
        (codes,) = ptx_interpreter.run(ptx, "=r,f,f,f,f", [x], [np.uint8], 4)
    assert codes.tolist() == expected.tolist()
    assert (".reg .b8 " if bits == 4 else ".reg .b16 ") in ptx


@pytest.mark.parametrize(
    ("name", "bits"), [("int8", 8), ("float8_e4m3fnuz", 8), ("float4_e2m1fn", 8)]
)
def test_other_formats_and_unpacked_fp4_have_no_instruction(name, bits):
    assert conversion_for(name, bits, 1200) == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW)
def test_values_next_to_each_tie_encode_as_in_torch_operations(name):
    record, x = db.info(name), near_every_bfloat16()
    for saturate in (True, False) if record.has_nan else (True,):
        assert torch.equal(
            encoded(x, codec_of(record, saturate)), codec.encode(x, record, saturate)
        )
    numbers = x.nan_to_num(0, math.inf, -math.inf)
    assert torch.equal(
        encoded(numbers, codec_of(record), has_nan=False), codec.encode(numbers, record)
    )


@pytest.mark.slow
def test_nan_is_expected_unless_the_caller_rules_it_out():
    x, codes = torch.tensor([math.nan, 1.0]), torch.empty(2, dtype=torch.int32)
    interpret(kernel_probes.encode_float, x, codes, codec_of(db.info("e4m3")), 2)
    assert codes.tolist() == [0x7F, 0x38]


@pytest.mark.slow
def test_an_integer_saturates_after_its_zero_point_is_added():
    x = torch.tensor([0.5, 1.5, -2.5, math.nan, 99, -99, 11.6, -3.4])
    assert encoded(x, codec_of(db.info("uint4")), zero_point=3.0).tolist() == [
        3,
        5,
        1,
        3,
        15,
        0,
        15,
        0,
    ]
    assert encoded(x, codec_of(db.info("int4")), zero_point=-3.0).tolist() == [
        13,
        15,
        11,
        13,
        7,
        8,
        7,
        10,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW)
def test_every_code_decodes_as_in_torch_operations_and_quickly_too(name):
    record = db.info(name)
    with_higher_bits = torch.arange(1024, dtype=torch.int32)
    own_bits = with_higher_bits % 2**record.bits if record.kind == "float" else with_higher_bits
    for codes, quickly in (own_bits, False), (with_higher_bits, True):
        values = torch.empty(1024)
        interpret(kernel_probes.decode, codes, values, codec_of(record), quickly, 1024)
        assert_same_values(values, codec.decode(codes, record))


def copied(source, dtype, count=None):
    def carrier(x):
        return x.view(torch.int16) if x.dtype == torch.bfloat16 else x

    target = torch.ones(len(source), dtype=dtype)
    interpret(
        kernel_probes.copy_wide, carrier(source), carrier(target), count or len(source), len(source)
    )
    return target


@pytest.mark.slow
@pytest.mark.parametrize("dtype", WIDE)
def test_loads_widen_and_stores_round_as_torch_does(dtype):
    x = near_every_bfloat16()
    ties = (x[: 2**16].view(torch.int32) + 2**15).view(torch.float32)
    assert_same_values(copied(x, dtype), x.to(dtype))
    assert_same_values(copied(ties, dtype), ties.to(dtype))
    assert_same_values(copied(x.to(dtype), torch.float32), x.to(dtype).float())
    assert copied(torch.full((4,), 5, dtype=dtype), torch.float32, count=3).tolist() == [5, 5, 5, 0]


@pytest.mark.slow
def test_float64_is_loaded_rounded_to_odd():
    x = torch.randn(1024, dtype=torch.float64) * torch.linspace(-160, 140, 1024).double().exp2()
    assert_same_values(copied(x, torch.float32), codec.to_float32(x))


@pytest.mark.slow
def test_the_largest_magnitude_of_a_row_counts_nan_above_infinity():
    x = torch.tensor([[1, -3], [-0.0, 0], [-math.inf, 9], [math.inf, math.nan]])
    bits = torch.empty(4, dtype=torch.int32)
    interpret(kernel_probes.largest, x, bits, 4, 2)
    assert_same_values(bits.view(torch.float32), torch.tensor([3, 0, math.inf, math.nan]))


@pytest.mark.slow
def test_a_fused_product_is_not_rounded_before_the_sum():
    a, b, c, result = map(torch.tensor, (1 + 2.0**-20, 3 - 3 * 2.0**-20, -3.0, 0.0))
    interpret(kernel_probes.fused_multiply_add, a, b, c, result)
    assert result == -3 * 2.0**-40


@pytest.mark.slow
@pytest.mark.parametrize("seed", [77, 0x1234_5678_9ABC_DEF1, -(2**40) - 3])
def test_noise_is_the_hash_of_the_seed_and_all_of_the_index(seed):
    indices = torch.cat([torch.arange(8), torch.randint(2**45, (56,))])
    chances = torch.empty(64)
    interpret(kernel_probes.noise, torch.tensor(seed), indices, chances, 64)
    assert chances.tolist() == [plain_noise(seed, index) for index in indices.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e2m1", "int8"])
def test_stochastic_rounding_is_that_of_torch_operations_up_to_2_to_the_20(name):
    record, x = db.info(name), near_every_bfloat16()
    chance = torch.randint(1, 8, x.shape) / 8  # Often this equals a value's own fraction.
    rounded = torch.empty_like(x)
    interpret(kernel_probes.round_stochastically, x, chance, rounded, codec_of(record), len(x))
    inside = torch.where(x.isfinite(), x.clamp(-(2**20), 2**20), x)
    assert_same_values(rounded, codec.round_stochastically(inside, record, chance).float())
