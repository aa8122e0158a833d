import numpy as np
import pytest
import torch
from quantized_samples import (
    assert_holds,
    sample,
    varied,
)

import dtype_bridge as db


def test_assignment_writes_through_a_view_and_at_indices():
    q, new = db.quantize(varied(8, 64), "mxfp4"), db.quantize(varied(2, 64), "mxfp4")
    expected = q.dequantize()
    q[3:5], expected[3:5] = new, new.dequantize()
    q[[7, 0]], expected[[7, 0]] = new, new.dequantize()
    assert torch.equal(q.dequantize(), expected)


MASK = torch.tensor([True, False, True, False])
WIDE_MASK = torch.arange(20).view(4, 5) % 3 == 0


@pytest.mark.parametrize(
    "scheme", ["mxfp4", "mxfp6", db.Scheme("int8", 8, zero_point=True)], ids=str
)
@pytest.mark.parametrize(
    "index",
    [
        [3, 0],
        MASK,
        WIDE_MASK,
        ([0, 3], [4, 1]),
        np.s_[1:, [4, 1]],
        np.s_[[3, 0], ...],
        np.s_[..., [4, 1], :],
        np.s_[None, [3, 0], 1],
        np.s_[[3, 0], 1, None],
    ],
    ids=range(9),
)
def test_whole_rows_are_written_as_torch_writes_them(scheme, index):
    q = sample(scheme, 4, 5, 41)
    expected = q.dequantize()
    new = varied(*expected[index].shape)
    q[index], expected[index] = new, db.quantize(new, scheme).dequantize()
    assert_holds(q, expected)


@pytest.mark.parametrize("shape", [(), (7,), (3, 1), (1, 1, 7), (2, 1, 1)])
def test_a_value_is_broadcast(shape):
    q = db.quantize(torch.zeros(4, 3, 7), "int8", scale=1)
    new, expected = torch.randint(1, 99, shape).float(), torch.zeros(4, 3, 7)
    q[[3, 1]] = expected[[3, 1]] = new
    assert_holds(q, expected)


@pytest.mark.parametrize("shape", [(5,), (9,), (1, 2, 3, 7), (2, 3)])
def test_a_value_that_does_not_broadcast_is_refused(shape):
    with pytest.raises(db.ArgumentError, match=r"needs a tensor of shape \(2, 3, 7\)"):
        sample("int8", 4, 3, 7)[[3, 1]] = torch.zeros(shape)


def test_single_bytes_are_written_under_the_scale_that_they_share():
    q = db.quantize(torch.zeros(2, 3), "uint8", scale=0.5, zero_point=9)
    q[[0, 1], [2, 0]] = torch.tensor([-2.0, 7.0])
    assert (q.data.tolist(), q.scale, q.zero_point) == ([[9, 9, 5], [23, 9, 9]], 0.5, 9)
    with pytest.raises(db.ArgumentError, match="would be clipped"):
        q[[0], [0]] = torch.tensor(1e3)


def test_a_global_scale_stays_and_block_scales_are_found():
    q = db.quantize(torch.ones(3, 16), "nvfp4", scale=0.5)
    q[[2]] = torch.full((16,), 24.0)
    assert (q.global_scale, q.scale[2].float(), q.dequantize()[2, 0]) == (0.5, 8, 24)


def test_a_part_of_a_block_keeps_the_scale_of_the_block():
    q = db.quantize(torch.full((2, 4), 127.0), "int8_row")
    q[:, :2][[1]] = torch.tensor([3.0, 4.0])
    assert q.dequantize().tolist() == [[127] * 4, [3, 4, 127, 127]]


@pytest.mark.parametrize(
    ("scheme", "options", "index"),
    [
        ("mxfp8", {}, np.s_[..., [1]]),
        ("mxfp8", {}, np.s_[:, :, [1]]),
        ("mxfp8", {}, np.s_[[1], ..., :8]),
        ("mxfp8", {}, np.s_[[1], :, 8:]),
        ("mxfp8", {}, np.s_[[1], ..., None]),
        ("mxfp8", {}, (WIDE_MASK, 0)),
        ("mxfp8", {}, torch.ones(4, 5, 32, dtype=torch.bool)),
        ("mxfp8", {}, np.s_[[1], 0, 0, 0]),
        ("mxfp8", {"axis": 1}, [1]),
        ("fp4", {}, np.s_[..., [1]]),
        ("fp8_block", {}, [1]),
    ],
    ids=range(11),
)
def test_indices_that_would_split_blocks_or_bytes_are_refused(scheme, options, index):
    with pytest.raises(db.ArgumentError, match="would split blocks or bytes"):
        sample(scheme, 4, 5, 32, **options)[index] = torch.ones(())


def test_swizzled_scales_batches_and_copies_take_no_indices():
    tiled = sample("mxfp8", 4, 32, swizzle=True)
    for q in tiled, sample("fp8", 4, 32, batch_dims=1), sample("fp8", 4, 32)._linked(is_copy=True):
        with pytest.raises(db.ArgumentError, match="takes no tensor of indices"):
            q[[1]] = torch.ones(32)


def test_a_write_that_would_drop_a_gradient_needs_no_grad():
    learned, plain = torch.ones(1, 32, requires_grad=True), torch.ones(1, 32)
    for target, value in (learned, plain), (plain, learned), (plain, db.quantize(learned, "mxfp8")):
        q = db.quantize(target * 2, "mxfp8")
        with pytest.raises(db.ArgumentError, match="No gradient flows"):
            q[[0]] = value
        with torch.no_grad():
            q[[0]] = value
        assert torch.equal(q.dequantize(), plain)


def test_a_write_counts_as_a_new_version():
    q = sample("mxfp8", 3, 32)
    before = q.data._version, q.scale._version
    q[[0]] = torch.ones(32)
    assert q.data._version > before[0] and q.scale._version > before[1]


def test_bad_input_names_its_cause():
    q = sample("fp8_row", 3, 8)
    with pytest.raises(IndexError, match=r"In shape \(3, 8\), index 3"):
        q[[3]] = torch.ones(8)
    with pytest.raises(db.ArgumentError, match="value must be a torch.Tensor"):
        q[[0]] = 1.0
    with pytest.raises(db.ArgumentError, match="is expanded"):
        db.QuantizedTensor(q.data, torch.ones(1, 1).expand(3, 1), "fp8_row")[[0]] = torch.ones(8)
