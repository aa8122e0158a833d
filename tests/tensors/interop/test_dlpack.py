"""Other libraries' arrays as tensors on the same memory."""

from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import dtype_bridge as db
from dtype_bridge.tensors.interop.dlpack import borrowed


@pytest.mark.parametrize(
    "name", ["float32", "bool", "uint8", "bfloat16", "float8_e5m2", "complex128"]
)
def test_a_numpy_array_keeps_its_type_strides_and_memory(name):
    array = np.ones((5, 6), getattr(ml_dtypes, name, name))[:, ::2].T
    tensor = borrowed(array, "x")
    assert (tensor.dtype, tensor.stride()) == (getattr(torch, name), (2, 6))
    assert tensor.data_ptr() == array.ctypes.data


def test_a_stride_of_zero_is_kept():
    array = np.lib.stride_tricks.as_strided(np.ones(3, np.float32), (5, 3), (0, 4))
    assert borrowed(array, "x").stride() == (0, 1)


def test_a_jax_array_is_shared():
    array = jnp.ones((3, 5), jnp.bfloat16)
    tensor = borrowed(array, "x")
    assert (tensor.dtype, tensor.data_ptr()) == (torch.bfloat16, array.unsafe_buffer_pointer())


def foreign(dtype):
    return SimpleNamespace(__dlpack__=None, dtype=dtype)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([1.0], "out must be a tensor or an array with __dlpack__, not a list"),
        (np.zeros(4, np.int8)[::-1], r"out has a negative stride, \(-1,\)"),
        (np.zeros(4, ml_dtypes.float6_e2m3fn), "NumPy gives each float6_e2m3fn a byte"),
        (foreign("float4_e2m1fn"), r"out holds float4_e2m1fn, .* from_numpy\(array\)"),
        (foreign("float6_e3m2fn"), r'encode\(values, "float6_e3m2fn"\)'),
        (foreign("float4_e0m3fn"), r'encode\(values, "float4_e0m3fn"\)'),
    ],
)
def test_what_cannot_be_borrowed_is_refused(array, message):
    with pytest.raises(db.ArgumentError, match=message):
        borrowed(array, "out")


@pytest.mark.parametrize("error", [BufferError, RuntimeError, TypeError])
def test_an_exporters_error_is_passed_on(error):
    array = SimpleNamespace(
        __dlpack__=mock.Mock(side_effect=error("in use")), __dlpack_device__=lambda: (1, 0)
    )
    with pytest.raises(db.ArgumentError, match="out could not be read through DLPack: in use"):
        borrowed(array, "out")
