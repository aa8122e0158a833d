import dataclasses

import pytest
import torch
from helpers import (
    assert_same_values,
)
from quantized_samples import (
    sample,
)
from torch.utils._pytree import tree_leaves

import dtype_bridge as db
from dtype_bridge.tensors.base import (
    Links,
    QuantizedBase,
    formats_of_codes,
    image_formats,
    tensor_level_fields,
    tensor_names,
)
from dtype_bridge.tensors.schemes import PRESETS


def test_facts_and_repr():
    q = db.quantize(torch.ones(4, 64, dtype=torch.bfloat16), "nvfp4")
    assert q.nbytes == 4 * 32 + 4 * 4 + 4
    assert (q.data.dtype, q.scale.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e4m3fn)
    assert db.library_type(q, "torch") == torch.float4_e2m1fn_x2
    assert len(tree_leaves(q)) == 3
    assert repr(q.mT.to("meta")) == (
        "QuantizedTensor(nvfp4, shape=(64, 4), axis=0, dtype=torch.bfloat16, device='meta')"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = None


PLAIN, LAST = torch.contiguous_format, torch.channels_last


def test_values_are_codes_less_zero_points_times_scales_in_any_order_of_axes():
    codes, zero_points = (
        torch.randint(-99, 99, shape, dtype=torch.int8) for shape in ((3, 8, 5), (3, 2, 5))
    )
    scales = torch.randint(1, 9, (3, 2, 5)).float()
    q = db.QuantizedTensor(
        codes,
        scales,
        db.Scheme("int8", 4, zero_point=True),
        zero_point=zero_points,
        axis=1,
        dtype="fp16",
    )
    expected = (codes.float() - zero_points.repeat_interleave(4, 1)) * scales.repeat_interleave(
        4, 1
    )
    assert_same_values(q.dequantize(), expected.half())
    assert_same_values(q.dequantize("fp64"), expected.double())
    assert (q.nbytes, q.ndim, q.batch_dims, q.element_type) == (
        120 + 4 * 30 + 30,
        3,
        0,
        db.DataType.INT8,
    )


@pytest.mark.parametrize("swizzle", [False, True, "rows"])
def test_each_tensor_of_a_batch_has_its_global_scale(swizzle):
    x = torch.tensor([6.0, 3, -1, 0.5]).repeat(4, 2, 3, 4) * torch.tensor([1.0, 2, 4, 8]).view(
        4, 1, 1, 1
    )
    q = db.quantize(x, "nvfp4", swizzle=swizzle, batch_dims=1)[::2]
    torch.testing.assert_close(q.dequantize(), x[::2])
    assert q.batch_dims == 1 and ("swizzled=True" in repr(q)) == bool(swizzle)


def test_one_scale_keeps_the_memory_format_and_a_scalar_stays_one():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=LAST)
    assert db.quantize(x, "fp8").dequantize().stride() == x.stride()
    assert db.quantize(torch.tensor(3.0), "mxfp4").dequantize().tolist() == 3
    assert (
        repr(db.quantize(x, "fp8"))
        == "QuantizedTensor(fp8, shape=(2, 3, 4, 5), dtype=torch.float32, device='cpu')"
    )
    assert db.quantize(x, "fp8", batch_dims=2).batch_dims == 2


def test_another_device_gets_a_tensor_that_is_no_longer_a_part():
    part = db.quantize(torch.ones(3, 16, requires_grad=True), "nvfp4")[1:]
    assert part.to("cpu") is part
    moved = part.to("meta")
    assert {leaf.device.type for leaf in tree_leaves(moved)} == {"meta"}
    assert moved._links.shared == () and moved.dequantize().requires_grad
    for dtype in "bf16", torch.float16:
        with pytest.raises(db.ArgumentError, match="call dequantize"):
            part.to(dtype)


def test_the_gradient_is_passed_on_only_while_it_is_recorded():
    x = torch.randn(3, 16, requires_grad=True)
    q = db.quantize(x, "nvfp4")
    q.dequantize().backward(x.detach())
    assert torch.equal(x.grad, x)
    with torch.no_grad():
        part = q[1:]
    assert not part.dequantize().requires_grad and part._links == Links(shared=("global_scale",))
    assert Links().is_copy is False


def test_a_source_without_a_gradient_gets_a_blank_proxy():
    x = torch.randn(3, 16, requires_grad=True)
    learned, plain = db.quantize(x, "fp8"), sample("fp8", 3, 16)
    plain._with_proxy(
        [plain, learned], lambda first, second: first + 2 * second
    ).dequantize().sum().backward()
    assert torch.equal(x.grad, torch.full((3, 16), 2.0))


def test_tensors_are_frozen_and_compared_by_identity():
    q = sample("fp8", 3)
    base = QuantizedBase._assemble(q._spec, q.data, q.scale)
    assert len({base, base._with(), base}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        base.axis = 1


@pytest.mark.parametrize(
    ("x", "formats"),
    [
        (torch.empty(3, 4, 5), (PLAIN, PLAIN)),
        (torch.empty(2, 3, 4, 5), (PLAIN, PLAIN)),
        # As in torch's convolutions, the axis that one image gains hides its order.
        (torch.empty(4, 5, 3).permute(2, 0, 1), (PLAIN, PLAIN)),
        (torch.empty(2, 3, 4, 5).to(memory_format=LAST), (LAST, PLAIN)),
        (torch.empty(2, 3, 1, 1).to(memory_format=LAST), (LAST, PLAIN)),
        (torch.empty(3, 4, 5, 2).permute(3, 0, 1, 2), (PLAIN, PLAIN)),
    ],
    ids=range(6),
)
def test_a_memory_format_is_found_for_a_batch_of_images_and_for_one(x, formats):
    assert image_formats(x) == formats


def test_an_order_that_blocks_or_packing_dictate_is_no_memory_format():
    x = torch.ones(2, 6, 4, 5).to(memory_format=LAST)
    found = [
        formats_of_codes(db.quantize(x, scheme, 1))[0] for scheme in ("fp8", "fp4", "int7", "mxfp8")
    ]
    assert found == [LAST, PLAIN, PLAIN, PLAIN]


def test_the_fields_with_tensors_follow_from_the_scheme():
    assert [tensor_names(PRESETS[name])[2:] for name in ("fp8", "nvfp4", "uint8")] == [
        [],
        ["global_scale"],
        ["zero_point"],
    ]
    assert "scale" in tensor_level_fields(PRESETS["fp8"]) and "scale" not in tensor_level_fields(
        PRESETS["nvfp4"]
    )


@pytest.mark.slow
def test_a_tensor_is_built_and_read_inside_a_compiled_graph():
    def doubled(q):
        return q._with(scale=q.scale * 2).dequantize()

    q = sample("int8_row", 3, 5)
    compiled = torch.compile(doubled, backend="eager", fullgraph=True)
    assert torch.equal(compiled(q), q.dequantize() * 2)
