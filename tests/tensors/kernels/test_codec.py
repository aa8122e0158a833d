"""Every code, every midpoint and every 16-bit value, against gfloat and ml_dtypes."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import NARROW, WIDE, assert_same_values, using

import dtype_bridge as db
from dtype_bridge.tensors.kernels import cpu, reference

pytestmark = pytest.mark.native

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


@pytest.fixture(params=[*cpu.extension.instruction_sets(), "reference"], autouse=True)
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


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", IN_ML_DTYPES)
def test_every_code_decodes_as_in_ml_dtypes(name, dtype):
    codes = np.arange(2 ** db.info(name).bits, dtype=np.uint8).repeat(32)
    expected = torch.from_numpy(codes.view(getattr(ml_dtypes, name)).astype(np.float64))
    assert_same_values(db.decode(torch.from_numpy(codes), name, dtype), expected.to(dtype))


@pytest.mark.parametrize("name", GFLOAT)
def test_every_code_decodes_as_in_gfloat(name):
    codes = range(2 ** GFLOAT[name].k)
    expected = torch.tensor([gfloat.decode_float(GFLOAT[name], code).fval for code in codes])
    assert_same_values(db.decode(torch.tensor(codes, dtype=torch.uint8), name), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("name", GFLOAT)
def test_saturating_rounding_is_gfloats(name, dtype):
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
def test_codes_without_saturation_are_ml_dtypes(name, dtype):
    x = probes(name, dtype)
    x = x[~x.isnan()]
    expected = x.double().numpy().astype(getattr(ml_dtypes, name))
    codes = db.encode(x, name, saturate=False).numpy()
    nan = np.isnan(expected)
    assert (np.isnan(codes.view(expected.dtype)) == nan).all()
    assert (codes == expected.view(np.uint8))[~nan].all()


@pytest.mark.parametrize("dtype", WIDE)
def test_e8m0_rounds_up(dtype):
    x = probes("e8m0", dtype)
    powers = 2.0 ** torch.arange(-127, 128, dtype=torch.float64)
    expected = torch.searchsorted(powers, x.double().abs())
    for saturate, top in ((True, 254), (False, 255)):
        codes = expected.clamp(max=top).masked_fill(x.isnan(), 255)
        assert torch.equal(db.encode(x, "e8m0", saturate).long(), codes)


@pytest.mark.slow
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_round_to_even_and_saturate(name):
    bits, signed = int(name[-1]), name[0] == "i"
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    x = all_values(torch.float16)
    expected = x.double().nan_to_num(0).round().clamp(low, high).long()
    codes = db.encode(x, name)
    assert torch.equal(codes.long(), expected % 2**bits)
    assert torch.equal(db.decode(codes, name, torch.int64), expected)
