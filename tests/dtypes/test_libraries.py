import pickle
import sys
import types

import cudnn
import cutlass
import ml_dtypes
import numpy as np
import pytest
import torch
import triton.language as tl
from helpers import python

import dtype_bridge as db
from dtype_bridge.dtypes.libraries import LIBRARIES, spelling


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ModuleNotFoundError('No module named cudnn')", "ModuleNotFoundError"),
        ("raise OSError('libcudnn.so.9: cannot open shared object file')", "OSError"),
        ("", "AttributeError"),
    ],
)
def test_a_missing_or_broken_library_leaves_the_others_working(tmp_path, source, cause):
    (tmp_path / "cudnn.py").write_text(source)
    code = """
        import dtype_bridge as db
        try:
            db.library_type("fp8", default=None)
        except db.MissingLibraryError as error:
            print(type(error.__cause__).__name__, "pip install nvidia-cudnn-frontend" in str(error))
        print(db.is_available("cudnn"), db.is_available("numpy"), db.library_type("fp8", "numpy"))
    """
    assert python(code, cwd=tmp_path).splitlines() == [f"{cause} True", "False True float8_e4m3fn"]


@pytest.mark.parametrize(
    ("thing", "expected"),
    [
        (torch.half, ("torch", "torch.float16")),
        (np.dtype("<f2"), ("numpy", "float16")),
        (np.dtype(">f2"), ("numpy", ">f2")),
        (ml_dtypes.bfloat16, ("numpy", "bfloat16")),
        (cudnn.data_type.HALF, ("cudnn", "HALF")),
        (tl.float16, ("triton", "fp16")),
        (cutlass.Float16, ("cutlass", "Float16")),
        (np.floating, None),
        (float, None),
        ("float16", None),
    ],
    ids=str,
)
def test_a_type_is_recognised_by_its_class(thing, expected):
    assert spelling(thing) == expected


def test_warps_types_are_recognised_by_their_place(monkeypatch):
    own, namesake = (type("float16", (), {}) for _ in range(2))
    monkeypatch.setitem(sys.modules, "warp", types.SimpleNamespace(float16=own))
    assert (spelling(own), spelling(namesake)) == (("warp", "float16"), None)


@pytest.mark.parametrize(
    ("library", "name", "expected"),
    [
        ("torch", "bfloat16", torch.bfloat16),
        ("numpy", "bool", np.dtype(bool)),
        ("numpy", "int4", np.dtype(ml_dtypes.int4)),
        ("triton", "float8_e5m2", tl.float8e5),
        ("dlpack", "int8", (0, 8, 1)),
        ("onnx", "float16", 10),
        ("cuda", "float16", 2),
    ],
    ids=str,
)
def test_a_table_holds_the_librarys_own_types(library, name, expected):
    assert LIBRARIES[library].build()[name] == expected


def test_dlpack_has_no_code_for_tf32():
    assert "tfloat32" not in LIBRARIES["dlpack"].build()


def test_an_enumerator_is_pickled_as_its_number():
    restored = pickle.loads(pickle.dumps(LIBRARIES["onnx"].build()["float16"]))
    assert (type(restored), restored) == (int, 10)


def test_a_namesake_of_a_library_is_not_taken_for_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cutlass", types.ModuleType("cutlass"))
    with pytest.raises(db.MissingLibraryError, match="not a working CUTLASS .* nvidia-cutlass-dsl"):
        LIBRARIES["cutlass"].build()
