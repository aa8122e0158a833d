"""The package's names load on first use."""

import pytest
from helpers import python

import dtype_bridge as db

LOADED = """
import sys
def loaded():
    heavy = {"torch", "numpy", "ml_dtypes", "cudnn", "cutlass", "triton", "onnx", "safetensors"}
    return sorted(heavy & set(sys.modules))
"""


def test_importing_and_naming_load_no_library():
    code = """
import dtype_bridge as db
for library in ("dlpack", "onnx", "safetensors", "cuda", "cudnn_c", "cutlass_cpp"):
    db.info(db.library_type("fp8", library))
print(loaded())
db.library_type("fp8", "numpy")
print(loaded())
"""
    assert python(LOADED + code).splitlines() == ["[]", "['ml_dtypes', 'numpy']"]


def test_recognising_an_object_loads_nothing_more():
    code = """
import numpy, dtype_bridge as db
print(db.data_type(numpy.zeros(1, "float16")).name, loaded())
"""
    assert python(LOADED + code) == "FLOAT16 ['numpy']"


def test_every_public_name_is_there_and_no_other():
    assert all(hasattr(db, name) for name in dir(db))
    with pytest.raises(AttributeError, match="no attribute 'quantise'"):
        _ = db.quantise
