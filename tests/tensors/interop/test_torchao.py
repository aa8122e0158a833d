"""torchao's tensors, against torchao's own results."""

import math
from types import SimpleNamespace

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import (
    Float8Tensor,
    Int8Tensor,
    MappingType,
    PerBlock,
    PerRow,
    PerTensor,
)

import dtype_bridge as db
from dtype_bridge.tensors.interop.torchao import _from_microscaled

FP4, E4M3 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
THEIRS = [
    ("fp8", lambda x: Float8Tensor.from_hp(x, granularity=PerTensor())),
    ("fp8_row", lambda x: Float8Tensor.from_hp(x, granularity=PerRow())),
    ("fp8_row", lambda x: Float8Tensor.from_hp(x, granularity=PerRow()).t()),
    ("fp8_block", lambda x: Float8Tensor.from_hp(x, granularity=PerBlock([128, 128]))),
    ("fp8_group", lambda x: Float8Tensor.from_hp(x, granularity=PerBlock([1, 128]))),
    ("int8", lambda x: Int8Tensor.from_hp(x, PerTensor())),
    ("int8_row", lambda x: Int8Tensor.from_hp(x, PerRow())),
    (None, lambda x: Int8Tensor.from_hp(x + 1, PerRow(), mapping_type=MappingType.ASYMMETRIC)),
    ("mxfp8", lambda x: MXTensor.to_mx(x, E4M3, 32)),
    ("mxfp8", lambda x: MXTensor.to_mx(x.view(8, 32, 384), E4M3, 32)),
    ("mxfp6", lambda x: MXTensor.to_mx(x, "fp6_e2m3", 32)),
    ("mxfp4", lambda x: MXTensor.to_mx(x[:200], FP4, 32, is_swizzled_scales=True).t()),
    (None, lambda x: NVFP4Tensor.to_nvfp4(x)),
    ("nvfp4", lambda x: NVFP4Tensor.to_nvfp4(x, 16, torch.tensor(0.01)).t()),
    ("nvfp4", lambda x: NVFP4Tensor.to_nvfp4(x[:200], 16, torch.tensor(0.01), None, True)),
    (
        "nvfp4",
        lambda x: NVFP4Tensor.to_nvfp4(x.view(2, 128, 384), 16, torch.tensor(0.1), None, True),
    ),
]


def varied(*shape):
    return torch.randn(shape) * 2 ** torch.randn(*shape[:-1], 1) * 2 ** torch.randn(shape[-1])


def assert_close(ours, theirs):
    """torchao multiplies the two levels of scale first, which moves the last bit."""
    torch.testing.assert_close(ours, theirs, rtol=2e-7, atol=0)


@pytest.mark.parametrize(("name", "make"), THEIRS)
def test_torchaos_tensors_come_and_go_in_the_same_memory(name, make):
    theirs = make(varied(256, 384))
    q = db.from_torchao(theirs)
    back = db.to_torchao(q)
    assert name is None or q.scheme.name == name
    assert type(back) is type(theirs)
    for other in (theirs, back):
        assert_close(q.dequantize(), other.dequantize())
        if name != "mxfp6":
            assert q.data.data_ptr() == other.qdata.data_ptr()
            assert q.scale.data_ptr() == other.scale.data_ptr()


@pytest.mark.parametrize("scheme", ["fp8", "int8", "fp8_block", "mxfp4", "nvfp4"])
def test_a_stack_reaches_torchao_with_each_scale(scheme):
    x = varied(3, 40, 128) * torch.tensor([1e-2, 1, 1e2]).view(3, 1, 1)
    q = db.quantize(x, scheme, batch_dims=1, swizzle="fp4" in scheme)
    assert_close(q.dequantize(), db.to_torchao(q).dequantize())
    assert torch.equal(db.from_torchao(db.to_torchao(q)).dequantize(), q.dequantize())


@pytest.mark.parametrize(
    "call",
    [
        db.describe,
        db.to_numpy,
        db.cute_tensor,
        lambda t: db.quantize(t, "fp8"),
        lambda t: db.linear(t, t),
    ],
)
def test_a_subclass_is_not_taken_for_the_dtype_that_it_reports(call):
    with pytest.raises(db.ArgumentError, match="NVFP4Tensor.* from_torchao"):
        call(NVFP4Tensor.to_nvfp4(torch.randn(32, 32, dtype=torch.bfloat16)))


Q = db.quantize(torch.ones(32, 64), "mxfp8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.from_torchao(torch.ones(2)), "not a Tensor"),
        (lambda: db.to_torchao(Q[:, :40]), "whole blocks"),
        (lambda: db.to_torchao(db.quantize(Q, "int4_group")), "no tensor like"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


def in_blocks(shape, sizes, scale_shape=None, named=True):
    """A Float8Tensor whose codes are all 1, so that its values are its scales."""
    grid = [math.ceil(length / size) for length, size in zip(shape, sizes, strict=True)]
    scale = torch.rand(grid)
    theirs = Float8Tensor(
        torch.ones(shape).to(E4M3),
        scale.reshape(grid if scale_shape is None else scale_shape),
        sizes if named else None,
        dtype=torch.float32,
    )
    for axis, size in enumerate(sizes):
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return theirs, scale


@pytest.mark.parametrize(
    ("sizes", "block", "axis"),
    [
        ([6, 10, 21], (), 2),
        ([9, 99, 99], (), 2),
        ([1, 1, 1], (1,), 2),
        ([1, 10, 1], (-1,), 1),
        ([1, 10, 21], (-1,), (1, 2)),
        ([3, 1, 1], (3,), 0),
        ([1, 2, 7], (2, 7), (1, 2)),
        ([1, 10, 8], (10, 8), (1, 2)),
    ],
)
def test_torchaos_block_sizes_become_a_block_and_its_axes(sizes, block, axis):
    theirs, values = in_blocks((6, 10, 21), sizes)
    q = db.from_torchao(theirs)
    assert (q.scheme.block, q.axis) == (block, axis)
    assert torch.equal(q.dequantize(), values)


@pytest.mark.parametrize(
    ("sizes", "scale_shape"), [([3, 7], None), ([6, 21], ()), ([6, 21], (1, 1, 1))]
)
def test_block_sizes_that_torchao_left_out_follow_from_the_scales(sizes, scale_shape):
    theirs, values = in_blocks((6, 21), sizes, scale_shape, named=False)
    assert torch.equal(db.from_torchao(theirs).dequantize(), values)


@pytest.mark.parametrize(
    ("scheme", "shape", "sizes"),
    [
        ("fp8", (7,), [7]),
        ("int8_row", (3, 7), [1, 7]),
        ("fp8_block", (5, 384), [5, 128]),
        (db.Scheme("e5m2", 1), (3, 7), [1, 1]),
    ],
    ids=str,
)
def test_a_block_is_no_larger_than_its_tensor_in_torchao(scheme, shape, sizes):
    q = db.quantize(torch.randn(shape), scheme)
    theirs = db.to_torchao(q)
    assert theirs.block_size == sizes
    assert_close(theirs.dequantize(), q.dequantize())


def test_zero_points_that_are_all_zero_are_dropped_where_they_can_be_read():
    theirs = Int8Tensor.from_hp(torch.randn(3, 8), PerRow())
    for device, is_kept in ("cpu", False), ("meta", True):
        parts = [part.to(device) for part in (theirs.qdata, theirs.scale, torch.zeros(3, 1).char())]
        moved = Int8Tensor(*parts[:2], [1, 8], torch.float32, parts[2])
        assert db.from_torchao(moved).scheme.zero_point is is_kept


@pytest.mark.parametrize(
    ("shape", "is_swizzled", "scale_shape"),
    [
        ((257, 96), True, (96, 32)),
        ((384, 96), True, (96, 32)),
        ((3, 384, 96), True, (3, 96, 32)),
        ((3, 192, 96), False, (3, 192, 6)),
    ],
)
def test_tiles_are_kept_where_torchao_can_show_them(shape, is_swizzled, scale_shape):
    q = db.quantize(varied(*shape), "nvfp4", swizzle=True)
    theirs = db.to_torchao(q)
    assert (theirs.is_swizzled_scales, theirs.scale.shape) == (is_swizzled, scale_shape)
    assert_close(theirs.dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("scheme", "shape", "axis"),
    [
        ("nvfp4", (3, 32, 5), 1),
        ("mxfp8", (64, 5), 0),
        ("mxfp6", (2, 3, 5, 64), 3),
        (db.Scheme("e3m2", 32, "e8m0"), (5, 64), 1),
        (db.Scheme("e5m2", 16, "e8m0"), (5, 48), 1),
    ],
    ids=str,
)
def test_microscaled_tensors_of_other_ranks_axes_and_elements_come_back(scheme, shape, axis):
    q = db.quantize(varied(*shape), scheme, axis)
    theirs = db.to_torchao(q)
    back = db.from_torchao(theirs)
    assert (theirs.shape, back.scheme, back.axis) == (shape, q.scheme, axis)
    assert torch.equal(back.dequantize(), q.dequantize())


def test_a_microscaled_vector_is_read():
    theirs = MXTensor.to_mx(torch.randn(1, 64), E4M3, 32)
    vector = SimpleNamespace(
        qdata=theirs.qdata[0],
        scale=theirs.scale[0],
        elem_dtype=E4M3,
        block_size=32,
        dtype=torch.float32,
        is_swizzled_scales=False,
    )
    assert_close(_from_microscaled(vector).dequantize(), theirs.dequantize()[0])


@pytest.mark.parametrize(
    ("scheme", "shape", "options", "message"),
    [
        ("fp8", (), {}, "no fp8 tensor of shape"),
        ("fp8", (0, 4), {}, "no fp8 tensor of shape"),
        ("mxfp8", (64,), {}, "no mxfp8 tensor of shape"),
        ("fp8_group", (4, 129), {}, "whole blocks"),
        ("mxfp8", (4, 16), {}, "whole blocks"),
        ("mxfp8", (4, 33), {}, "whole blocks"),
        ("uint8", (4, 64), {}, "no tensor like"),
        ("float8_e3m4", (4, 64), {}, "no tensor like"),
        ("fp4", (4, 64), {}, "no tensor like"),
        (db.Scheme("int8", 32, "e8m0"), (4, 64), {}, "no tensor like"),
        (db.Scheme("e4m3", 16, "e4m3"), (4, 64), {}, "no tensor like"),
        (db.Scheme("fp4", 32, "e4m3"), (4, 64), {}, "no tensor like"),
        (db.Scheme("fp4", 16, "e5m2"), (4, 64), {}, "no tensor like"),
        (db.Scheme("e4m3", (), "e8m0"), (4, 64), {}, "no tensor like"),
        (db.Scheme("e4m3", -1, "e8m0"), (4, 64), {}, "no tensor like"),
        (db.Scheme("e4m3", (4, 32), "e8m0"), (4, 64), {}, "no tensor like"),
        ("mxfp8", (3, 64, 4), {"axis": 1}, "no tensor like"),
        ("nvfp4", (64, 3, 4), {"axis": 0}, "no tensor like"),
        ("nvfp4", (2, 3, 64, 4), {"axis": 2}, "no tensor like"),
        ("nvfp4", (4, 64), {"batch_dims": 1}, "no tensor like"),
        ("nvfp4", (3, 4, 64), {"batch_dims": 2}, "no tensor like"),
    ],
    ids=str,
)
def test_what_torchao_cannot_hold_is_refused(scheme, shape, options, message):
    with pytest.raises(db.NoEquivalentError, match=message):
        db.to_torchao(db.quantize(torch.ones(shape), scheme, **options))


def test_what_we_cannot_hold_is_refused():
    with pytest.raises(
        db.NoEquivalentError, match=r"at most two axes, but this one is \[3, 2, 7\]"
    ):
        db.from_torchao(in_blocks((6, 10, 21), [3, 2, 7])[0])
    smoothed = Int8Tensor.from_hp(torch.ones(3, 8), PerRow())
    smoothed.act_pre_scale = torch.ones(8)
    with pytest.raises(db.NoEquivalentError, match="act_pre_scale"):
        db.from_torchao(smoothed)
    for impostor in type("MXTensor", (), {}), type("Other", (), {"__module__": "torchao"}):
        with pytest.raises(db.ArgumentError, match=f"not a {impostor.__name__}"):
            db.from_torchao(impostor())
    with pytest.raises(db.ArgumentError, match="takes a QuantizedTensor, not a Tensor"):
        db.to_torchao(torch.ones(3))
