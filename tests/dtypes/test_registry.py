import enum
import inspect
import pickle

import cudnn
import cutlass
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import triton.language as tl

import dtype_bridge as db
from dtype_bridge.dtypes.libraries import LIBRARIES
from dtype_bridge.dtypes.registry import table

BUILT_IN = list(LIBRARIES)[:11]  # Other tests may have registered more.


@pytest.mark.parametrize(
    ("dtype", "library", "expected"),
    [
        (torch.float8_e4m3fn, "cudnn", cudnn.data_type.FP8_E4M3),
        (torch.uint32, "cudnn", cudnn.data_type.UINT32),
        (torch.int4, "cudnn", cudnn.data_type.INT4),
        (torch.float8_e4m3fn, "cutlass", cutlass.Float8E4M3FN),
        (cudnn.data_type.FP4_E2M1, "torch", torch.float4_e2m1fn_x2),
        (cutlass.Float8E4M3, "numpy", np.dtype(ml_dtypes.float8_e4m3)),
        (tl.float8e4nv, " Torch ", torch.float8_e4m3fn),
        (tl.int1, "torch", torch.bool),
        (jnp.bfloat16, "safetensors", "BF16"),
        (jnp.zeros(2, jnp.float8_e5m2), "cutlass_cpp", "cutlass::float_e5m2_t"),
        (np.float16, "onnx", 10),
        (np.zeros(2, np.int8), "cuda", 3),
        (torch.zeros(2), "dlpack", (2, 32, 1)),
        ((17, 4, 2), "cudnn_c", 16),
    ],
)
def test_known_pairs(dtype, library, expected):
    for _ in ("cold", "warm"):
        assert db.library_type(dtype, library) == expected


@pytest.mark.parametrize("library", BUILT_IN)
def test_every_type_comes_back(library):
    for name, theirs in table(library).items():
        # CUDA has one code for the signed and the unsigned E4M3.
        expected = "float8_e4m3fn" if (library, name) == ("cuda", "float8_e4m3fnu") else name
        assert db.library_type(name, library) == theirs
        assert db.info(theirs).name == expected
        if isinstance(theirs, int):
            assert db.info(int(theirs), source=library).name == expected


@pytest.mark.parametrize(
    ("dtype", "library", "message"),
    [
        (torch.float8_e4m3fnuz, "cudnn", "Its FP8_E4M3 is float8_e4m3fn, which has another bias"),
        (cutlass.Float8E4M3, "torch", "torch has no float8_e4m3\\."),
        (cutlass.Float8E4M3B11FNUZ, "torch", "torch has no float8_e4m3b11fnuz"),
        (cutlass.TFloat32, "torch", "torch has no tfloat32"),
        (torch.empty(4, dtype=torch.int4), "cudnn", "a byte for each value"),
        (torch.empty(4, dtype=torch.int4), "cutlass", "a byte for each value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_near_type_is_never_substituted(dtype, library, message):
    with pytest.raises(db.NoEquivalentError, match=message):
        db.library_type(dtype, library)
    assert db.library_type(dtype, library, default=None) is None


def test_uint8_is_fp4_only_on_request():
    for flag, expected in [(False, cutlass.Uint8), (True, cutlass.Float4E2M1FN)] * 2:
        assert db.library_type(torch.uint8, "cutlass", interpret_uint8_as_fp4x2=flag) is expected


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("FLOAT16", ["f16", "fp16", "half", " torch.Float16\n", "torch.half", "CUDA_R_16F"]),
        ("BFLOAT16", ["bf16", "BF16", "cutlass::bfloat16_t", "\u00a0bfloat16"]),
        ("FLOAT32", ["f32", "fp32", "float", "np.float32"]),
        ("FLOAT8_E4M3FN", ["fp8", "e4m3", "F8_E4M3", "FP8_E4M3", "Float8E4M3FN"]),
        ("FLOAT8_E4M3", ["float8_e4m3", "Float8E4M3"]),
        ("FLOAT8_E8M0FNU", ["e8m0", "F8_E8M0"]),
        ("FLOAT4_E2M1FN", ["fp4", "torch.float4_e2m1fn_x2", "F4"]),
    ],
)
def test_names_as_people_type_them(name, spellings):
    assert {db.data_type(spelling) for spelling in spellings} == {db.DataType[name]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.data_type("bflaot16"), "Did you mean 'bfloat16'"),
        (lambda: db.data_type("float17"), r"mean ('\w+') or (?!\1)"),
        (lambda: db.data_type("fp6"), "Did you mean 'fp6_e2m3' or 'fp6_e3m2'"),
        (lambda: db.data_type(10), "source='onnx'"),
        (lambda: db.data_type(8, source="onnx"), "code 8 is no format"),
        (lambda: db.data_type(3, source="cudnn"), "no stable integer codes"),
        (lambda: db.data_type(None), "is not a type"),
        (lambda: db.data_type([]), "is not a type"),
        (lambda: db.data_type(torch.qint8), "torch's torch.qint8"),
        (lambda: db.data_type(tl.float8e4b15), "fp8e4b15"),
        (lambda: db.data_type(cudnn.data_type.FAST_FLOAT_FOR_FP8), "FAST_FLOAT_FOR_FP8"),
        (lambda: db.data_type(np.dtype(">f4")), ">f4"),
        (lambda: db.library_type("fp8", "cutlas"), "Did you mean 'cutlass'"),
    ],
)
def test_the_unknown_is_named(call, message):
    with pytest.raises(db.UnknownTypeError, match=message):
        call()


def test_the_errors_have_their_usual_bases():
    bases = {
        db.UnknownTypeError: ValueError,
        db.NoEquivalentError: ValueError,
        db.MissingLibraryError: ImportError,
    }
    for error, base in bases.items():
        assert issubclass(error, base) and issubclass(error, db.DTypeBridgeError)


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


def test_library_type_behaves_as_a_function():
    assert next(iter(inspect.signature(db.library_type).parameters)) == "dtype"
    assert pickle.loads(pickle.dumps(db.library_type)) is db.library_type
    half = torch.compile(
        lambda x: x.to(db.library_type("f16", "torch")), fullgraph=True, backend="eager"
    )
    assert half(torch.ones(1)).dtype == torch.float16


@pytest.mark.parametrize(
    ("code", "name"),
    [("f4", "float32"), ("<f2", "float16"), ("f8", "float64"), ("i8", "int64"), ("i4", "int32"),
     ("u1", "uint8"), ("c8", "complex64"), ("?", "bool"), ("d", "float64"), ("B", "uint8")],
)  # fmt: skip
def test_numpys_codes_count_bytes(code, name):
    assert db.info(code, source="numpy").name == name


@pytest.mark.parametrize(
    "name",
    ["float", "int", "uint", "complex", "long", "intc", "half", "double", "ubyte", "f8", "i4"],
)
def test_a_name_from_numpy_means_what_numpy_says(name):
    expected = np.dtype(name)
    assert db.library_type(name, "numpy", source="numpy") == expected
    assert db.library_type(f" {name} ", "numpy", source="numpy") == expected


def test_tvms_name_for_packed_fp4_is_read():
    assert db.library_type("float4_e2m1fnx2", "torch") == torch.float4_e2m1fn_x2
