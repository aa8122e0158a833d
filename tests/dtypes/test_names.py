"""Each table against the library that it describes, or that library's header."""

import ctypes
import importlib.util
import json
import re
import subprocess
from pathlib import Path

import cudnn
import cutlass
import cutlass.torch
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import triton.language as tl
from triton.runtime.jit import mangle_type

import dtype_bridge as db
from dtype_bridge.dtypes.registry import table

# Where the packages with headers are. An environment with another torch borrows them from there.
SITE = Path(importlib.util.find_spec("cutlass_library").origin).parents[1]
CUDA_INCLUDE = next(SITE.glob("nvidia/*/include/library_types.h")).parent
TORCH = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def test_every_number_type_of_torch_and_ml_dtypes_is_known():
    opaque = {dtype for dtype in TORCH if re.match(r"torch\.(q|bits)", str(dtype))}
    assert TORCH - opaque == set(table("torch").values())
    for name, dtype in table("torch").items():
        assert str(dtype).removesuffix("_x2") == f"torch.{name}"
    for name, scalar in vars(ml_dtypes).items():
        if isinstance(scalar, type) and issubclass(scalar, np.generic):
            assert db.info(scalar).name == name


def test_cudnn_agrees_wherever_it_has_an_answer():
    answers = {dtype: cudnn.datatypes.torch_to_cudnn_data_type(dtype) for dtype in TORCH}
    answers = {dtype: theirs for dtype, theirs in answers.items() if theirs is not None}
    assert len(answers) >= 13
    for dtype, theirs in answers.items():
        assert db.library_type(dtype) is theirs
        assert db.library_type(theirs, "torch") is dtype
    unmapped = {member.name for member in set(cudnn.data_type) - set(table("cudnn").values())}
    assert unmapped == {
        "NOT_SET",
        "INT8x4",
        "UINT8x4",
        "INT8x32",
        "FAST_FLOAT_FOR_FP8",
        "BYTE_BOOLEAN",
    }


def test_cutlass_types_have_our_widths_and_fields():
    for name, numeric in vars(cutlass).items():
        if re.fullmatch(r"(B|T|)Float\w*\d\w*|U?[Ii]nt\d+", name):
            assert db.info(numeric).name in table("cutlass")
    for name, numeric in table("cutlass").items():
        record = db.info(name)
        assert numeric.width == (1 if name == "bool" else record.bits)
        if hasattr(numeric, "_exponent_width"):
            fields = numeric.exponent_width, numeric.mantissa_width
            assert fields == (record.exponent_bits, record.mantissa_bits)
        elif record.kind == "int":
            assert numeric.signed == record.is_signed
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu):
        assert cutlass.torch.dtype(db.library_type(dtype, "cutlass")) is dtype


def test_triton_types_are_those_that_its_launcher_picks():
    for name, theirs in table("triton").items():
        tensor = torch.empty(1, dtype=db.library_type(name, "torch"))
        assert tl.str_to_ty(mangle_type(tensor), None).element_ty == theirs
        assert not theirs.is_floating() or theirs.exponent_bias == db.info(name).bias


def test_onnx_codes_are_onnxs():
    for name, code in table("onnx").items():
        assert getattr(onnx.TensorProto, code.name) == code
        assert onnx.helper.tensor_dtype_to_np_dtype(code).name == name
    assert len(table("onnx")) == len(onnx.TensorProto.DataType.keys()) - 2  # UNDEFINED and STRING


@pytest.mark.parametrize("name", table("safetensors"))
def test_safetensors_names_are_those_that_it_writes_and_reads(name):
    ours, size = table("safetensors")[name], db.info(name).nbytes(8)
    header = json.dumps({"x": {"dtype": ours, "shape": [8], "data_offsets": [0, size]}}).encode()
    assert safetensors.deserialize(len(header).to_bytes(8, "little") + header + bytes(size))
    if dtype := db.library_type(name, "torch", default=None):
        written = safetensors.torch.save({"x": torch.empty(8, dtype=dtype)})
        assert f'"dtype":"{ours}"'.encode() in written


def test_dlpack_types_are_those_that_torch_exports():
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for name, dtype in table("torch").items():
        # torch exports its one-byte int4 and the like as int8, and refuses bcomplex32.
        if name != "bcomplex32" and not re.fullmatch(r"u?int[1-7]", name):
            capsule = torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=dtype))
            dtype_address = pointer(capsule, b"dltensor") + 20  # After data, device and ndim.
            code, bits, lanes = ctypes.string_at(dtype_address, 3)
            assert db.library_type(name, "dlpack")[:2] == (code, bits)
            assert db.info((code, bits, lanes)).name == name


def assert_compiles(tmp_path, lines, *folders):
    (tmp_path / "consumer.cpp").write_text("\n".join(lines))
    includes = [f"-isystem{folder}" for folder in folders] + [f"-I{db.get_include()}"]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-Wall", "-Werror", *includes, "consumer.cpp"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


CUDA_RUNTIME_INCLUDE = SITE / "triton/backends/nvidia/include"


def test_the_header_agrees_with_those_of_cudnn_cuda_and_dlpack(tmp_path):
    headers = ["dtype_bridge/data_type.h", "cudnn_graph.h", "library_types.h", "ATen/dlpack.h"]
    lines = [f"#include <{header}>" for header in headers] + ["using namespace dtype_bridge;"]
    claims = ["info(DataType::FLOAT8_E4M3FN).max() == 448"]
    cudnn_header = (SITE / "nvidia/cudnn/include/cudnn_graph.h").read_text()
    for library, column in (("cudnn_c", "cudnn"), ("cuda", "cuda")):
        for name, code in table(library).items():
            # cuDNN has that one from 9.26 on, and CUDA's bindings have it before its headers.
            if "E5M3" not in code.name or code.name in cudnn_header:
                claims.append(f"info(DataType::{name.upper()}).{column} == {code.name}")
                claims.append(f"{code.name} == {int(code)}")
    dlpack_header = (SITE / "torch/include/ATen/dlpack.h").read_text()
    for theirs in set(re.findall(r"kDL(Float\d_\w+) =", dlpack_header)):
        claims.append(f"info(DataType::{theirs.upper()}).dlpack == kDL{theirs}")
    assert len(claims) > 90
    lines += [f"static_assert({claim});" for claim in claims]
    folders = (
        SITE / "nvidia/cudnn/include",
        CUDA_INCLUDE,
        CUDA_RUNTIME_INCLUDE,
        SITE / "torch/include",
    )
    assert_compiles(tmp_path, lines, *folders)


def test_cutlass_cpp_names_are_types_of_our_widths_and_fields(tmp_path):
    lines = ["#include <cutlass/numeric_types.h>", "#include <cutlass/complex.h>"]
    for name, theirs in table("cutlass_cpp").items():
        record = db.info(name)
        if name != "bool":
            lines.append(f"static_assert(cutlass::sizeof_bits<{theirs}>::value == {record.bits});")
        if fields := re.search(r"_(u?)e(\d)m(\d)_t", theirs):
            unsigned = "u" if record.is_scale else ""
            ours = unsigned, str(record.exponent_bits), str(record.mantissa_bits)
            assert fields.groups() == ours
    folders = (
        SITE / "cutlass_library/source/include",
        CUDA_INCLUDE,
        CUDA_INCLUDE / "cccl",
        CUDA_RUNTIME_INCLUDE,
    )
    assert_compiles(tmp_path, lines, *folders)


def test_every_type_of_cuda_cudnn_and_triton_is_mapped_or_listed_as_left_out():
    from cuda.bindings.runtime import cudaDataType

    def unknown(types):
        found = set()
        for theirs in types:
            try:
                db.info(theirs)
            except db.UnknownTypeError:
                found.add(theirs.name)
        return found

    assert unknown(cudaDataType) == {
        f"CUDA_C_{bits}{sign}" for bits in (4, 8, 16, 32, 64) for sign in "IU"
    }
    assert unknown(cudnn.data_type.__members__.values()) == {
        "NOT_SET",
        "FAST_FLOAT_FOR_FP8",
        "INT8x4",
        "INT8x32",
        "UINT8x4",
    }
    assert unknown(each for each in vars(tl).values() if type(each) is tl.dtype) == {
        "void",
        "fp8e4b15",
    }
    assert all(int(getattr(cudaDataType, code.name)) == code for code in table("cuda").values())
