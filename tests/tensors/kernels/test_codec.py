"""Every code, every midpoint and every 16-bit value, against gfloat and ml_dtypes."""

import math

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import NARROW, WIDE, assert_same_values, using
from kernel_jobs import (
    plain_noise,
)

import dtype_bridge as db
from dtype_bridge.tensors.kernels import (
    codec,
    cpu,
    reference,
)

FLOATS = [name for name in NARROW if db.info(name).kind == "float"]
INTEGERS = [name for name in NARROW if name not in FLOATS]
IN_ML_DTYPES = [name for name in FLOATS if name != "float8_e4m3fnu"]


def described(bits, precision, bias, high_nans, signed=True, negative_zero=True, infinite=False):
    domain = gfloat.Domain.Extended if infinite else gfloat.Domain.Finite
    return gfloat.FormatInfo(
        "", bits, precision, bias=bias, is_signed=signed, domain=domain, num_high_nans=high_nans,
        has_nz=signed and negative_zero, has_subnormals=True, is_twos_complement=False,
    )  # fmt: skip


GFLOAT = {
    "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "float6_e2m3fn": gfloat.formats.format_info_ocp_e2m3,
    "float6_e3m2fn": gfloat.formats.format_info_ocp_e3m2,
    "float4_e2m1fn": gfloat.formats.format_info_ocp_e2m1,
    "float8_e4m3fnuz": described(8, 4, 8, 0, negative_zero=False),
    "float8_e5m2fnuz": described(8, 3, 16, 0, negative_zero=False),
    "float8_e4m3b11fnuz": described(8, 4, 11, 0, negative_zero=False),
    "float8_e4m3": described(8, 4, 7, 7, infinite=True),
    "float8_e3m4": described(8, 5, 3, 15, infinite=True),
    "float8_e5m3fnu": described(8, 4, 15, 1, signed=False),
    "float8_e4m3fnu": described(7, 4, 7, 1, signed=False),
}


@pytest.fixture(params=[*cpu.extension.instruction_sets(), "reference"])
def every_kernel(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", request.param)
    with using(reference if request.param == "reference" else cpu):
        yield


def all_values(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def probes(name, dtype):
    """All 16-bit values; in wider types, each value and midpoint and their neighbours."""
    if dtype.itemsize == 2:
        return all_values(dtype)
    spec = GFLOAT.get(name, gfloat.formats.format_info_ocp_e8m0)
    values = torch.tensor([gfloat.decode_float(spec, code).fval for code in range(2**spec.k)])
    values = values[values.isfinite()].abs().unique().double()
    values = torch.cat([values, 2 * values[-1:] - values[-2:-1]])
    points = torch.cat([values, (values[1:] + values[:-1]) / 2]).to(dtype)
    near = [points.nextafter(points.new_tensor(toward)) for toward in (0, torch.inf)]
    far = torch.tensor([1e-300, 1e-44, 1e30, 1e300, torch.inf, torch.nan], dtype=torch.float64)
    points = torch.cat([points, *near, far.to(dtype)])
    return torch.cat([points, -points])


@pytest.mark.parametrize("name", IN_ML_DTYPES)
@pytest.mark.native
def test_every_code_decodes_as_in_ml_dtypes(every_kernel, name):
    codes = np.arange(2 ** db.info(name).bits, dtype=np.uint8).repeat(32)
    expected = torch.from_numpy(codes.view(getattr(ml_dtypes, name)).astype(np.float64))
    for dtype in WIDE:
        assert_same_values(db.decode(torch.from_numpy(codes), name, dtype), expected.to(dtype))


@pytest.mark.parametrize("name", GFLOAT)
@pytest.mark.native
def test_every_code_decodes_as_in_gfloat(every_kernel, name):
    codes = range(2 ** GFLOAT[name].k)
    expected = torch.tensor([gfloat.decode_float(GFLOAT[name], code).fval for code in codes])
    assert_same_values(db.decode(torch.tensor(codes, dtype=torch.uint8), name), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", GFLOAT)
@pytest.mark.native
def test_saturating_rounding_is_gfloats(every_kernel, name, dtype):
    x, record = probes(name, dtype), db.info(name)
    exact = x.double() if record.is_signed else x.double().abs()
    exact = exact.clamp(-1e9, 1e9)
    expected = gfloat.round_ndarray(GFLOAT[name], exact.nan_to_num(0).numpy(), sat=True)
    expected = torch.from_numpy(expected).masked_fill(
        x.isnan(), torch.nan if record.has_nan else record.max
    )
    assert_same_values(db.decode(db.encode(x, name), name, torch.float64), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", [name for name in FLOATS if db.info(name).is_signed])
@pytest.mark.native
def test_codes_without_saturation_are_ml_dtypes(every_kernel, name, dtype):
    x = probes(name, dtype)
    x = x[~x.isnan()]
    expected = x.double().numpy().astype(getattr(ml_dtypes, name))
    codes = db.encode(x, name, saturate=False).numpy()
    nan = np.isnan(expected)
    assert (np.isnan(codes.view(expected.dtype)) == nan).all()
    assert (codes == expected.view(np.uint8))[~nan].all()


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.native
def test_e8m0_rounds_up(every_kernel, dtype):
    x = probes("e8m0", dtype)
    powers = 2.0 ** torch.arange(-127, 128, dtype=torch.float64)
    expected = torch.searchsorted(powers, x.double().abs())
    for saturate, top in ((True, 254), (False, 255)):
        codes = expected.clamp(max=top).masked_fill(x.isnan(), 255)
        assert torch.equal(db.encode(x, "e8m0", saturate).long(), codes)


@pytest.mark.slow
@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.native
def test_integers_round_to_even_and_saturate(every_kernel, name):
    bits, signed = int(name[-1]), name[0] == "i"
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    x = all_values(torch.float16)
    expected = x.double().nan_to_num(0).round().clamp(low, high).long()
    codes = db.encode(x, name)
    assert torch.equal(codes.long(), expected % 2**bits)
    assert torch.equal(db.decode(codes, name, torch.int64), expected)


@pytest.mark.parametrize(
    ("name", "magnitudes", "sign", "nan", "largest", "overflow"),
    [
        ("e4m3", 0x7F, 0x80, 0x7F, 0x7E, 0x7F),
        ("e5m2", 0x7F, 0x80, 0x7F, 0x7B, 0x7C),
        ("e4m3fnuz", 0x7F, 0x80, 0x80, 0x7F, 0x80),
        ("e3m2", 0x1F, 0x20, 0x1F, 0x1F, 0x1F),
        ("e2m1", 7, 8, 7, 7, 7),
        ("e8m0", 0xFF, 0, 0xFF, 0xFE, 0xFF),
    ],
)
def test_the_special_codes_are_those_of_the_specifications(
    name, magnitudes, sign, nan, largest, overflow
):
    record = db.info(name)
    assert (codec.magnitude_mask(record), codec.sign_mask(record)) == (magnitudes, sign)
    assert (codec.nan_code(record), codec.max_code(record)) == (nan, largest)
    assert codec.overflow_code(record, saturate=True) == largest
    assert codec.overflow_code(record, saturate=False) == overflow


def test_float64_is_rounded_to_odd():
    ulp = 2.0**-23
    given = [
        1,
        1 + ulp / 4,
        1 + 3 * ulp / 4,
        1 + 5 * ulp / 4,
        1 + 7 * ulp / 4,
        1 + 2 * ulp,
        1e-300,
        1e300,
        math.inf,
        math.nan,
    ]
    odd = [
        1,
        1 + ulp,
        1 + ulp,
        1 + ulp,
        1 + ulp,
        1 + 2 * ulp,
        2.0**-149,
        (2 - ulp) * 2.0**127,
        math.inf,
        math.nan,
    ]
    for sign in (1, -1):
        x = sign * torch.tensor(given, dtype=torch.float64)
        assert_same_values(codec.to_float32(x), sign * torch.tensor(odd))


def test_encoding_saturates_unless_told_otherwise_and_gives_nan_its_code():
    x = torch.tensor([1e9, -math.inf, math.nan, -1e-9, 1.0625, 1.1875])
    assert codec.encode(x, db.info("e4m3")).tolist() == [0x7E, 0xFE, 0x7F, 0x80, 0x38, 0x3A]
    assert codec.encode(x, db.info("e4m3fnuz")).tolist() == [0x7F, 0xFF, 0x80, 0, 0x40, 0x42]
    assert codec.encode(x, db.info("e2m1")).tolist() == [7, 15, 7, 8, 2, 2]


def test_an_integer_is_rounded_before_its_zero_point_is_added():
    x = torch.tensor([0.5, 1.5, -2.5, math.nan, 99, -99])
    assert codec.encode(x, db.info("uint4"), zero_point=3).tolist() == [3, 5, 1, 3, 15, 0]
    assert codec.encode(x, db.info("int3")).tolist() == [0, 2, 6, 0, 3, 4]


def test_decoding_ignores_the_bits_above_a_code():
    codes = torch.tensor([0xF5, 0x13, 0x2C], dtype=torch.uint8)
    assert codec.decode(codes, db.info("int3")).tolist() == [-3, 3, -4]
    assert codec.decode(codes, db.info("uint4")).tolist() == [5, 3, 12]
    assert codec.decode(codes, db.info("e2m1")).tolist() == [3, 1.5, -2]


@pytest.mark.parametrize("seed", [0, 77, 0x1234_5678_9ABC_DEF1, -(2**40) - 3])
def test_noise_is_the_hash_of_the_seed_and_the_index(seed):
    expected = torch.tensor([plain_noise(seed, index) for index in range(105)])
    assert_same_values(codec.noise(torch.tensor([seed]), (3, 5, 7)), expected.view(3, 5, 7))


@pytest.mark.parametrize(
    ("name", "value", "below", "above"),
    [
        ("int8", 2.25, 2, 3),
        ("int8", -6.25, -6, -7),
        ("e2m1", 4.5, 4, 6),
        ("e2m1", -0.125, -0.0, -0.5),
        ("e4m3", 104 + 2, 104, 112),
        ("e5m2", 2.0**-18, 0, 2.0**-16),
    ],
)
def test_a_value_a_quarter_of_the_way_rounds_away_a_quarter_of_the_time(name, value, below, above):
    chance = torch.tensor([0, 0.2499, 0.25, 0.9])
    rounded = codec.round_stochastically(torch.full((4,), value), db.info(name), chance)
    assert_same_values(rounded, torch.tensor([above, above, below, below], dtype=torch.float64))


def test_stochastic_rounding_keeps_exact_and_special_values():
    x = torch.tensor([1.5, -0.0, math.inf, -math.inf, math.nan])
    assert_same_values(codec.round_stochastically(x, db.info("e4m3"), torch.zeros(5)), x.double())


@pytest.mark.parametrize(
    ("bits", "size"), [(1, 3), (2, 5), (3, 9), (4, 10), (5, 15), (6, 15), (7, 21), (8, 19)]
)
def test_codes_are_packed_from_the_lowest_bit_and_padded_to_whole_packs(bits, size):
    codes = torch.randint(2**bits, (3, 19), dtype=torch.int32)
    numbers = [sum(code << bits * n for n, code in enumerate(row)) for row in codes.tolist()]
    data = codec.pack(codes + 2**bits, bits)  # The bits above a code are dropped.
    assert data.dtype == torch.uint8
    assert data.tolist() == [list(number.to_bytes(size, "little")) for number in numbers]
    padded = torch.nn.functional.pad(codes, (0, size * 8 // bits - 19))
    assert_same_values(codec.unpack(data, bits), padded.to(torch.uint8))
