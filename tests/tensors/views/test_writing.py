import numpy as np
import pytest
import torch
from quantized_samples import (
    assert_holds,
    can_swizzle,
    sample,
    varied,
)
from torch.utils._pytree import tree_map

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.views.writing import check_unexpanded

every_preset = pytest.mark.parametrize("scheme", PRESETS)


@every_preset
def test_copy_keeps_the_addresses_in_and_out_of_inference_mode(scheme):
    with torch.inference_mode():
        frozen = db.quantize(varied(130, 256), scheme)
    for q in (frozen, db.quantize(varied(130, 256), scheme, swizzle=can_swizzle(scheme))):
        addresses, x = tree_map(torch.Tensor.data_ptr, q), varied(130, 256)
        assert q.copy_(x) is q
        assert vars(tree_map(torch.Tensor.data_ptr, q)) == vars(addresses)
        assert torch.equal(q.dequantize(), db.quantize(x, scheme).dequantize())


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "uint8", "fp8_block"])
def test_a_write_to_a_view_leaves_the_rest_alone(scheme):
    q = db.quantize(torch.randn(64, 64), scheme)
    before = q.dequantize()
    with pytest.raises(db.ArgumentError, match="shares its .*scale"):
        q[:32].copy_(db.quantize(torch.randn(32, 64) * 9, scheme))
    assert torch.equal(q.dequantize(), before)
    q[:32].copy_(before[32:])
    assert torch.equal(q.dequantize()[32:], before[32:])
    torch.testing.assert_close(q.dequantize()[:32], before[32:])


def test_values_that_vanish_under_a_shared_scale_give_a_warning():
    q = db.quantize(torch.randn(64, 64), "nvfp4")
    with pytest.warns(UserWarning, match="keeps the global_scale"):
        q[:32].copy_(torch.randn(32, 64) * 1e-9)


@every_preset
def test_a_write_never_sends_the_gradient_to_values_that_are_gone(scheme):
    old, new = (torch.randn(256, 128, requires_grad=True) for _ in range(2))
    q = db.quantize(old, scheme)
    with pytest.raises(db.ArgumentError, match="gradient"):
        q[:128].copy_(new[:128])
    q.copy_(new)
    with torch.no_grad():  # As after an optimizer's step.
        q.copy_(new)
    q.dequantize().sum().backward()
    assert old.grad is None and torch.equal(new.grad, torch.ones(256, 128))


def test_a_write_is_never_lost_and_never_reaches_half_of_a_tensor():
    q = db.quantize(varied(256, 64), "mxfp8")
    tiled, before = q.swizzle(), q.dequantize()
    with pytest.raises(db.ArgumentError, match="This is a copy"):
        tiled[5:9].copy_(q[:4])
    q.copy_(varied(256, 64))
    assert torch.equal(tiled.dequantize(), before)
    assert torch.equal(tiled.unswizzle().dequantize(), before)


@pytest.mark.parametrize(
    "scheme",
    ["fp8_group", "fp8_block", "fp8_row", "uint8", db.Scheme("int8", 128, zero_point=True)],
    ids=str,
)
@pytest.mark.parametrize(
    "index", [(slice(None), slice(None, None, 2)), slice(None, None, 2)], ids=str
)
def test_a_strided_write_leaves_the_values_in_between(scheme, index):
    x = torch.randn(128, 128)
    q = db.quantize(x, scheme)
    expected = q.dequantize()
    q[index] = x[index] * 0.5
    expected[index] = q.dequantize()[index]
    assert torch.equal(q.dequantize(), expected)
    torch.testing.assert_close(q.dequantize()[index], x[index] * 0.5, rtol=0.07, atol=0.03)


@pytest.mark.parametrize("scheme", ["int8", "uint8", "fp8", "nvfp4", "fp8_block"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_write_that_would_be_clipped_is_refused(scheme, sign):
    x = torch.randn(128, 64).clamp(-3, 3)
    x[0, :2] = torch.tensor([4.0, -4.0])
    q = db.quantize(x, scheme)
    before = q.clone()
    q[:1] = x[:1]
    larger = x[:1].clone()
    larger[0, 5] = 5.0 * sign
    with pytest.raises(db.ArgumentError, match="would be clipped"):
        q[:1] = larger
    testing.assert_equal(q, before)


def test_clipping_on_purpose():
    q = db.quantize(torch.ones(4, 8), "fp8")
    q[:1] = db.quantize(torch.full((1, 8), 9.0), q.scheme, q.axis, scale=q[:1].scale)
    assert torch.equal(q.dequantize(), torch.ones(4, 8))


def total(q):
    return q.dequantize().sum()


@pytest.mark.parametrize("view", [lambda q: q.mT, lambda q: q.reshape(2, 2, 64), lambda q: q[None]])
@pytest.mark.parametrize("writes_to_view", [True, False])
def test_no_gradient_reaches_overwritten_values(view, writes_to_view):
    old = torch.randn(4, 64, requires_grad=True)
    q = db.quantize(old, "mxfp8")
    copy = q.clone()
    written, other = (view(q), q) if writes_to_view else (q, view(q))
    new = torch.randn(written.shape, requires_grad=True)
    written.copy_(new)
    with pytest.raises(db.ArgumentError, match="overwritten through another view"):
        total(other)
    total(written).backward()
    assert old.grad is None and torch.equal(new.grad, torch.ones_like(new))
    total(copy).backward()
    assert torch.equal(old.grad, torch.ones_like(old))


def test_a_source_keeps_its_gradient_when_its_copy_is_overwritten():
    x = torch.randn(4, 64, requires_grad=True)
    source, q = db.quantize(x, "mxfp8"), db.quantize(torch.zeros(4, 64), "mxfp8")
    q.copy_(source).copy_(torch.ones(4, 64))
    total(source).backward()
    assert torch.equal(x.grad, torch.ones_like(x))


Q = db.quantize(torch.ones(8, 64), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q.copy_(Q[:4]), "shape"),
        (lambda: Q[:4].copy_(Q), "shape"),
        (lambda: Q.copy_(1.0), "not float"),
        (lambda: Q.copy_(np.ones((8, 64))), "other must be a torch.Tensor"),
        (lambda: Q.copy_(sample("mxfp4", 8, 64, axis=0)), "Convert it first"),
        (lambda: sample("fp4", 4, 4, axis=0).copy_(sample("fp4", 4, 4)), "Convert it first"),
        (lambda: sample("fp8", 4, 4).copy_(sample("fp8", 4, 4, batch_dims=1)), "Convert it first"),
        (lambda: Q.copy_(db.quantize(Q, "nvfp4")), "Convert it first"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("scheme", "options", "lowest", "highest", "half_step"),
    [
        ("int4", {}, -24, 21, 1.5),
        ("uint4", {"zero_point": 4}, -12, 33, 1.5),
        ("fp4", {}, -18, 18, 2.25),
        ("fp8", {}, -1344, 1344, 42),
    ],
)
def test_a_value_may_lie_half_a_step_beyond_the_last_code(
    scheme, options, lowest, highest, half_step
):
    q = db.quantize(torch.zeros(2, 2), scheme, scale=3, **options)
    q[0] = torch.tensor([lowest - half_step, highest + half_step]).float()
    assert q.dequantize().tolist() == [[lowest, highest], [0, 0]]
    for value in lowest - half_step * 1.02, highest + half_step * 1.02:
        with pytest.raises(db.ArgumentError, match=r"keeps the scale .* scale=view.scale\)"):
            q[0] = torch.tensor([0, value])


def test_infinity_saturates_under_a_shared_scale():
    q = db.quantize(torch.zeros(2, 1), "int8", scale=1)
    q[0] = torch.tensor([torch.inf])
    assert q.dequantize().tolist() == [[127], [0]]


@pytest.mark.filterwarnings("error")
def test_the_warning_comes_at_an_error_of_a_third_and_names_the_callers_line():
    q = db.quantize(
        torch.zeros(2, 1),
        "int8",
        scale=4,
    )
    for value in 3.0, 3.1, 0.0:
        q[0].copy_(torch.tensor([value]))
    with pytest.warns(
        UserWarning, match="keeps the scale.* up to 2.9 are off by up to 1.1"
    ) as caught:
        q[0].copy_(torch.tensor([2.9]))
    assert caught[0].filename == __file__


def test_empty_views_and_meta_tensors_take_writes():
    q = sample("fp8", 3, 5)
    assert q[:0].copy_(torch.ones(0, 5)).shape == (0, 5)
    assert q.to("meta")[:2].copy_(torch.ones(2, 5)).device.type == "meta"


@pytest.mark.parametrize("scheme", ["uint8", "nvfp4", db.Scheme("fp4", (), "e4m3", True)], ids=str)
@pytest.mark.parametrize("batch_dims", [0, 1, 2])
def test_a_scale_for_several_tensors_is_written_to_each(scheme, batch_dims):
    q, new = sample(scheme, 3, 4, 16, batch_dims=2), sample(scheme, 3, 4, 16, batch_dims=batch_dims)
    assert_holds(q.copy_(new), new.dequantize())


def test_bytes_under_one_scale_are_copied_whatever_their_axis():
    new = sample("fp8", 3, 5, axis=0)
    assert_holds(sample("fp8", 3, 5).copy_(new), new.dequantize())


def test_overlapping_parts_are_read_before_they_are_written():
    q = sample("mxfp8", 5, 32)
    before = q.dequantize()
    q[1:] = q[:-1]
    assert torch.equal(q.dequantize()[1:], before[:-1])


def test_a_write_counts_as_a_new_version():
    q = sample("mxfp8", 3, 32)
    before = q.data._version, q.scale._version
    q.copy_(torch.ones(3, 32))
    assert q.data._version > before[0] and q.scale._version > before[1]


def test_only_several_entries_at_one_address_count_as_expanded():
    one = torch.ones(())
    check_unexpanded([torch.ones(2, 3), one.expand(1, 1), one.expand(0)])
    q = db.QuantizedTensor(torch.ones(2, 3, dtype=torch.int8), one.expand(2, 1), "int8_row")
    with pytest.raises(db.ArgumentError, match="is expanded"):
        q.copy_(torch.zeros(2, 3))
    assert torch.equal(q.dequantize(), torch.ones(2, 3))


@pytest.mark.slow
def test_a_compiled_write_lands_and_checks_for_clipping_when_it_runs():
    def write(q, row):
        q[1].copy_(row)

    q = db.quantize(torch.zeros(2, 3), "int8", scale=1)
    compiled = torch.compile(write, backend="eager", fullgraph=True)
    compiled(q, torch.tensor([1.0, 2, 3]))
    assert q.data.tolist() == [[0, 0, 0], [1, 2, 3]]
    with pytest.raises(RuntimeError, match="would be clipped"):
        compiled(q, torch.tensor([1.0, 2, 300]))
