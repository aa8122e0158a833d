import enum
import pickle

import ml_dtypes
import numpy as np
import pytest

import dtype_bridge as db
from dtype_bridge.dtypes.registry import table


def test_the_enum_is_plain_and_its_numbers_are_fixed():
    assert issubclass(db.DataType, enum.Enum) and not issubclass(db.DataType, int)
    assert pickle.loads(pickle.dumps(db.DataType.BFLOAT16)) is db.DataType.BFLOAT16
    released = """float64 float32 tfloat32 float16 bfloat16 e4m3fn e5m2 e4m3fnuz e5m2fnuz
        float8_e4m3 e4m3b11fnuz e3m4 e8m0fnu e5m3fnu e4m3fnu e2m3fn e3m2fn e2m1fn bool int128 int64
        int32 int16 int8 int7 int6 int5 int4 int3 int2 int1 uint128 uint64 uint32 uint16 uint8 uint7
        uint6 uint5 uint4 uint3 uint2 uint1 complex128 complex64 complex32 bcomplex32"""
    assert [db.data_type(name).value for name in released.split()] == list(range(1, 48))


def test_known_sizes_and_kinds():
    assert db.info("float8_e5m2fnuz").eps == 0.25
    assert (db.info("fp4").nbytes((3, 8)), db.info("e2m3").nbytes(3)) == (12, 3)
    assert db.info("e8m0").is_scale and not db.info("e8m0").is_fp8
    assert db.info("e5m2").is_fp8 and not db.info("int8").is_fp8


@pytest.mark.parametrize("name", table("numpy"))
def test_limits_are_those_of_ml_dtypes(name):
    record, dtype = db.info(name), table("numpy")[name]
    assert dtype.name == name
    if record.kind == "int":
        theirs = ml_dtypes.iinfo(dtype)
        assert (record.bits, record.min, record.max) == (theirs.bits, theirs.min, theirs.max)
    elif record.kind == "float":
        theirs = ml_dtypes.finfo(dtype)
        for limit in ("bits", "max", "min", "eps", "smallest_normal", "smallest_subnormal"):
            assert getattr(record, limit) == float(getattr(theirs, limit)), limit
        assert (record.exponent_bits, record.mantissa_bits) == (theirs.nexp, theirs.nmant)
        if record.bits <= 8:
            values = np.arange(2**record.bits, dtype=np.uint8).view(dtype).astype(float)
            special_values = np.isnan(values).any(), np.isinf(values).any(), (values == 0).any()
            assert (record.has_nan, record.has_infinity, record.has_zero) == special_values
    else:
        assert record.bits == 8 * dtype.itemsize


def test_bytes_are_rounded_up_once():
    assert [db.info("int1").nbytes(count) for count in (0, 1, 8, 9)] == [0, 1, 1, 2]
    assert db.info("int3").nbytes((3, 5)) == 6
    with pytest.raises(db.ArgumentError, match="negative"):
        db.info("int8").nbytes((2, -1))


@pytest.mark.parametrize("name", ["fp4", "fp16", "uint8"])
def test_these_are_neither_fp8_nor_scales(name):
    assert not db.info(name).is_fp8 and not db.info(name).is_scale
