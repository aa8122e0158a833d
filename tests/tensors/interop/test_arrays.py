import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import dtype_bridge as db

SHARED = "bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


@pytest.mark.parametrize("name", [*SHARED.split(), "float32", "uint16", "bool", "complex128"])
def test_bits_strides_and_memory_are_shared(name):
    dtype = getattr(torch, name)
    tensor = torch.tensor([[1, 2, 4, 8]] * 3).to(dtype)[1:, ::2].mT
    array = db.to_numpy(tensor)
    assert (array.dtype.name, array.ctypes.data) == (name, tensor.data_ptr())
    assert array.tolist() == np.array([[1, 1], [4, 4]]).astype(array.dtype).tolist()
    back = db.from_numpy(array)
    assert (back.dtype, back.stride(), back.data_ptr()) == (dtype, (2, 4), tensor.data_ptr())


def test_nan_payloads_survive():
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    back = db.from_numpy(db.to_numpy(bits.view(torch.bfloat16))[::-1])
    assert torch.equal(back.view(torch.int16), bits.flip(0))


def test_fp4_is_packed_and_unpacked():
    array = np.array([[1, 6], [-0.5, 3], [0, 2]], ml_dtypes.float4_e2m1fn)
    tensor = db.from_numpy(array)
    assert tensor.view(torch.uint8).tolist() == [[0x72], [0x59], [0x40]]
    assert db.to_numpy(tensor, packed_axis=1).tolist() == array.tolist()
    assert db.to_numpy(tensor.mT, packed_axis=0).tolist() == array.T.tolist()


def test_int4_takes_a_byte_on_both_sides():
    tensor = db.from_numpy(np.array([-8, 7], ml_dtypes.int4))
    assert (tensor.dtype, db.cast(tensor, "int32").tolist()) == (torch.int4, [-8, 7])


def test_arrays_that_torch_cannot_share_are_copied():
    source = jnp.array([1.5, -2], jnp.float8_e4m3fn)
    tensor = db.from_numpy(source)
    assert tensor.float().tolist() == [1.5, -2]
    tensor.zero_()
    assert source[0] == 1.5
    assert db.from_numpy(np.array([1.5], ">f4")).item() == db.from_numpy(np.float16(1.5)) == 1.5
    assert db.to_numpy(torch.tensor(1.5, requires_grad=True)) == 1.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.from_numpy([1.0]), "not a list"),
        (lambda: db.from_numpy(torch.ones(2)), "not a Tensor"),
        (lambda: db.from_numpy(np.ma.ones(2)), "not a MaskedArray"),
        (lambda: db.from_numpy(np.ones(2, ml_dtypes.float8_e4m3)), "torch has no float8_e4m3"),
        (lambda: db.from_numpy(np.ones(3, ml_dtypes.float4_e2m1fn)), "multiple of 2"),
        (lambda: db.from_numpy(np.array(["a"])), "not a number format"),
        (lambda: db.to_numpy(torch.ones(2, device="meta")), "no values"),
        (lambda: db.to_numpy(db.cast(torch.ones(2, 8), "fp4")[:, ::2]), "unit stride"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


@pytest.mark.parametrize("name", ["float64", "int64", "complex64", "int32", "float16"])
def test_numpys_own_types_keep_their_values(name):
    array = np.array([[1, -2, 3]], name)
    tensor = db.from_numpy(array)
    assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), [[1, -2, 3]])
    assert np.shares_memory(db.to_numpy(tensor), array)


def test_lazy_conjugates_and_negations_are_resolved():
    z = torch.tensor([1 + 2j])
    assert (db.to_numpy(z.conj()).tolist(), db.to_numpy(z.conj().imag).tolist()) == ([1 - 2j], [-2])


def test_fp4_is_unpacked_along_its_axis_among_three():
    array = np.arange(30, dtype=np.uint8).reshape(3, 5, 2).repeat(3, 2) % 16
    tensor = db.from_numpy(array.view(ml_dtypes.float4_e2m1fn)).permute(2, 0, 1)
    assert db.to_numpy(tensor).view(np.uint8).tolist() == array.transpose(2, 0, 1).tolist()


def test_only_strides_that_torch_lacks_cause_a_copy():
    memory = np.arange(12, dtype=np.complex64)
    for strides, is_shared in ((0,), True), ((24,), True), ((12,), False):
        array = np.lib.stride_tricks.as_strided(memory, (3,), strides)
        tensor = db.from_numpy(array)
        assert (tensor.tolist(), tensor.data_ptr() == memory.ctypes.data) == (
            array.tolist(),
            is_shared,
        )
    unaligned = np.zeros(13, np.uint8)[1:].view(np.float32)
    assert db.from_numpy(unaligned).data_ptr() % 4 == 0
    assert db.from_numpy(np.arange(3, dtype=np.int8)[::-1]).tolist() == [2, 1, 0]
