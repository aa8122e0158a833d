"""torchao's tensors, against torchao's own results."""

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
