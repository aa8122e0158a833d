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
from helpers import python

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


@pytest.mark.slow
def test_first_use_from_16_threads():
    code = """
        import sys, threading, dtype_bridge as db
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        libraries, barrier = ["cudnn", "cutlass", "torch", "numpy"] * 4, threading.Barrier(16)

        def use(library):
            barrier.wait()
            return db.library_type("fp8", library), db.Scheme("fp8")

        results = list(ThreadPoolExecutor(16).map(use, libraries))
        print(len({id(theirs) for theirs, _ in results}), {db.info(t).name for t, _ in results})
    """
    assert python(code) == "4 {'float8_e4m3fn'}"


def test_a_type_that_the_installed_version_lacks_names_that_version():
    code = """
        import ml_dtypes, dtype_bridge as db
        del ml_dtypes.float4_e2m1fn
        try:
            db.library_type("fp4", "numpy")
        except db.NoEquivalentError as error:
            print(f"ml_dtypes {ml_dtypes.__version__} has no float4_e2m1fn" in str(error))
    """
    assert python(code) == "True"


def test_a_registered_library_is_lazy_and_works_both_ways(tmp_path):
    (tmp_path / "chip.py").write_text("class Half: pass")
    code = """
        import sys, dtype_bridge as db
        db.register_library("Chip", lambda chip: {"fp16": chip.Half}, module="chip")
        print("chip" in sys.modules, db.data_type(db.library_type("half", "chip")).name)
        for name, types in (("chip", {}), ("other", {"fp17": 1})):
            try:
                db.register_library(name, types)
            except ValueError as error:
                print(str(error)[:15])
        db.register_library("other", {"fp8": 7})
        print(db.data_type(7, source="other").name)
    """
    expected = ["False FLOAT16", "A library named", "Unknown type 'f", "FLOAT8_E4M3FN"]
    assert python(code, cwd=tmp_path).splitlines() == expected


def test_a_subclass_of_str_is_not_taken_for_a_name():
    class Foreign(str):
        pass

    for use in (
        db.info,
        lambda dtype: db.cast(torch.ones(1), dtype),
        lambda dtype: db.quantize(torch.ones(1), dtype),
    ):
        with pytest.raises(db.UnknownTypeError, match="plain str"):
            use(Foreign("e4m3"))
    names = np.str_("bf16"), enum.StrEnum("Names", ["bf16"]).bf16
    assert {db.info(name).name for name in names} == {"bfloat16"}


@pytest.mark.parametrize("triple", [(2, 32, 2), (17, 4, 4), (0, 8, 0), (2, 32), (2, 32, 1, 1)])
def test_dlpacks_lanes_only_fill_a_byte(triple):
    with pytest.raises(db.UnknownTypeError):
        db.info(triple)


def test_a_scheme_is_no_type():
    with pytest.raises(db.UnknownTypeError, match="names a scheme"):
        db.info("nvfp4")


def test_a_near_type_with_the_same_bias_differs_in_its_special_values():
    with pytest.raises(db.NoEquivalentError, match="float8_e4m3fn, which has other special values"):
        db.library_type("float8_e4m3", "cudnn")


def test_only_a_tensor_of_small_integers_is_padded():
    assert db.library_type(torch.empty(1, dtype=torch.int8)) == cudnn.data_type.INT8
    assert db.library_type(torch.empty(1, dtype=torch.float4_e2m1fn_x2)) == cudnn.data_type.FP4_E2M1
    assert db.library_type(torch.empty(1, dtype=torch.int4), "numpy") == ml_dtypes.int4
    assert db.info("int8", interpret_uint8_as_fp4x2=True).name == "int8"
    assert db.data_type("uint8") == db.info("uint8").data_type == db.DataType.UINT8


@pytest.mark.parametrize(
    ("name", "types", "message"),
    [(" ", {}, "non-empty"), ("a", [], "a mapping"), ("Torch", {}, "already")],
)
def test_a_bad_library_is_not_registered(name, types, message):
    with pytest.raises(db.ArgumentError, match=message):
        db.register_library(name, types)
    assert "a" not in LIBRARIES and db.is_available("torch")
