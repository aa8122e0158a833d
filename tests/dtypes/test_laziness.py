"""Each of these needs a fresh interpreter."""

import pytest
from helpers import python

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
