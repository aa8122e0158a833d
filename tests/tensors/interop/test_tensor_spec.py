"""Shapes, strides and alignments in elements, against arithmetic done by hand."""

from types import SimpleNamespace

import cudnn
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import dtype_bridge as db
from dtype_bridge.tensors.interop import tensor_spec
from dtype_bridge.tensors.interop.tensor_spec import has_memory

BYTES = torch.zeros(3, 5, 12, dtype=torch.uint8)
FP4 = torch.float4_e2m1fn_x2


def layout(tensor, **options):
    spec = db.describe(tensor, **options)
    return spec.dtype.name, spec.shape, spec.strides


def test_a_plain_tensor_or_array_is_described_as_it_is():
    assert layout(BYTES.mT) == ("UINT8", (3, 12, 5), (60, 1, 12))
    assert layout(np.zeros((3, 5), np.float16).T) == ("FLOAT16", (5, 3), (1, 5))
    assert layout(BYTES.view(torch.int8), interpret_uint8_as_fp4x2=True)[0] == "INT8"
    assert layout(BYTES.float(), interpret_uint8_as_fp4x2=True)[0] == "FLOAT32"
    assert layout(db.quantize(BYTES.float(), "mxfp8").mT) == (
        "FLOAT8_E4M3FN",
        (3, 12, 5),
        (60, 1, 12),
    )


def test_pairs_count_twice_along_their_axis_and_in_the_other_strides():
    assert layout(BYTES.view(FP4)) == ("FLOAT4_E2M1FN", (3, 5, 24), (120, 24, 1))
    assert layout(BYTES.mT[:, :7], interpret_uint8_as_fp4x2=True)[1:] == ((3, 14, 5), (120, 1, 24))
    assert layout(BYTES.view(FP4)[..., :1], packed_axis=2)[1:] == ((3, 5, 2), (120, 24, 1))


@pytest.mark.parametrize(
    ("scheme", "shape", "axis", "strides"),
    [
        ("mxfp6", (5, 10), 1, (12, 1)),
        ("int3", (5, 17), 1, (24, 1)),
        ("nvfp4", (7, 5), 0, (1, 8)),
        (db.Scheme("int4", (4, 4)), (3, 5, 7), (1, 2), (40, 8, 1)),
    ],
    ids=str,
)
def test_packed_codes_have_their_own_shape_and_padded_rows(scheme, shape, axis, strides):
    q = db.quantize(torch.ones(shape), scheme, axis)
    assert layout(q) == (q.scheme.element.name, shape, strides)


def test_a_packed_scalar_is_one_code():
    assert layout(db.quantize(torch.ones(()), "int4")) == ("INT4", (1,), (1,))


def test_only_the_strides_of_axes_that_step_have_to_suit_the_packing():
    assert layout(db.QuantizedTensor(BYTES[0, :1, :3].as_strided((1, 3), (4, 1)), 1.0, "e2m3"))[
        1
    ] == (1, 4)
    assert layout(BYTES.view(FP4)[:0, :, ::2], packed_axis=2)[1] == (0, 5, 12)
    assert layout(BYTES.view(FP4)[..., ::12], packed_axis=2)[1:] == ((3, 5, 2), (120, 24, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: db.describe(BYTES.view(FP4)[..., ::6], packed_axis=2),
            "4-bit codes must be adjacent along axis 2",
        ),
        (lambda: db.describe(BYTES.view(FP4)[..., :1].expand(3, 5, 2), packed_axis=2), "adjacent"),
        (
            lambda: db.describe(db.QuantizedTensor(BYTES.as_strided((2, 3), (4, 1)), 1.0, "e2m3")),
            "start on a whole code",
        ),
        (lambda: db.describe(torch.tensor([1j]).conj()), "resolve_conj"),
        (lambda: db.describe(torch.tensor([1j]).conj().imag), "resolve_neg"),
        (lambda: db.describe(BYTES.view(torch.uint7)), "a byte for each value"),
        (lambda: db.describe(BYTES.to_sparse()), "sparse"),
        (lambda: db.describe(BYTES.view(FP4)[..., ::2]), "unit stride"),
        (lambda: db.cudnn_tensor(None, BYTES.view(torch.float8_e4m3fnuz)), "another bias"),
        (lambda: db.cudnn_tensor(None, BYTES[:0]), "no empty tensor"),
    ],
)
def test_memory_that_a_kernel_would_misread_is_refused(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


def test_meta_and_fake_tensors_have_no_memory():
    with FakeTensorMode():
        fake = torch.empty(3)
    real, meta = torch.ones(3), torch.ones(3, device="meta")
    tensors = real, torch.nn.Parameter(real), meta, torch.nn.Parameter(meta), fake
    assert list(map(has_memory, tensors)) == [True, True, False, False, False]


def test_the_alignment_is_the_largest_power_of_two_in_the_address_up_to_256():
    meta = torch.empty(2000, dtype=torch.float32, device="meta")
    assert [db.describe(meta[start:]).alignment for start in (0, 3, 12, 96, 1024)] == [
        256,
        4,
        16,
        128,
        256,
    ]
    array = np.zeros(600, np.uint8)
    assert db.describe(array[-array.ctypes.data % 256 + 24 :]).alignment == 8


def test_a_spec_can_be_a_key():
    assert {db.describe(BYTES): "found"}[db.describe(BYTES[:])] == "found"


def declared(tensor, *name, **options):
    return db.cudnn_tensor(SimpleNamespace(tensor=dict), tensor, *name, **options)


def test_cudnn_gets_the_layout_the_type_and_the_options():
    expected = {"dim": [3, 5, 12], "stride": [60, 12, 1], "data_type": cudnn.data_type.UINT8}
    assert declared(BYTES, "x", uid=7) == expected | {"name": "x", "uid": 7}
    pairs = declared(BYTES[..., None], interpret_uint8_as_fp4x2=True, packed_axis=2)
    assert (pairs["dim"], pairs["data_type"]) == ([3, 5, 24, 1], cudnn.data_type.FP4_E2M1)
    assert declared(torch.ones(())) == {
        "dim": [1],
        "stride": [1],
        "data_type": cudnn.data_type.FLOAT,
        "name": "",
    }


@pytest.mark.parametrize(
    ("version", "has_type", "is_taken"),
    [(92500, True, True), (92600, True, True), (92499, True, False), (92500, False, False)],
)
def test_bool_needs_a_cudnn_that_reads_a_byte_for_each(monkeypatch, version, has_type, is_taken):
    data_type = SimpleNamespace(BYTE_BOOLEAN="bytes") if has_type else SimpleNamespace()
    library = SimpleNamespace(data_type=data_type, backend_version=lambda: version)
    monkeypatch.setattr(tensor_spec, "require", lambda *names: library)
    if is_taken:
        assert declared(BYTES.bool())["data_type"] == "bytes"
    else:
        with pytest.raises(db.NoEquivalentError, match="from 9.25 on"):
            declared(BYTES.bool())


def test_a_real_graph_takes_fp4_counted_in_values():
    q = db.quantize(torch.ones(4, 7), "nvfp4").mT
    tensor = db.cudnn_tensor(cudnn.pygraph(), q)
    assert (tuple(tensor.get_dim()), tuple(tensor.get_stride())) == ((7, 4), (1, 8))
    assert tensor.get_data_type() == cudnn.data_type.FP4_E2M1
