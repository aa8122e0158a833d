"""Operands cut and padded to the rows that kernels are built for."""

import math

import described
import pytest
import torch
from cases import BF16, meta
from operator_calls import blank

import dtype_bridge as db
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.routes.cudnn.staging import staged_operands
from dtype_bridge.tensors.row_buckets import bucket

TILES, ZERO_POINTS = db.Scheme("fp8", (4, 8)), db.Scheme("uint8", 8, zero_point=True)


def padded_by_copies(values, rows):
    return values[torch.arange(rows).clamp(max=len(values) - 1)]


def test_the_buckets_end_with_the_first_that_holds_the_size():
    assert [buckets.buckets_up_to(n) for n in (1, 2, 4, 5)] == [[1], [1, 4], [1, 4], [1, 4, 8]]
    assert buckets.buckets_up_to(161)[-4:] == [64, 128, 160, 192]


def test_a_kernel_that_takes_its_rows_is_built_for_128_or_a_power_of_two_from_4096():
    sizes = {1: 128, 128: 128, 129: 4096, 4096: 4096, 4097: 8192, 8192: 8192, 20001: 32768}
    assert {rows: buckets.override_size(rows) for rows in sizes} == sizes


@pytest.mark.parametrize(
    ("scheme", "shape", "options", "expected"),
    [
        (BF16, (5,), {}, True),
        (BF16, (), {}, False),
        ("fp8", (), {}, False),
        ("fp8", (5,), {}, True),
        ("fp8", (3, 5, 32), {"axis": 0}, True),
        ("fp8", (3, 5, 32), {"batch_dims": 1}, False),
        ("fp4", (3, 6, 32), {}, True),
        ("fp4", (3, 6, 32), {"axis": 1}, False),
        ("fp4", (4, 6, 32), {"axis": 0}, False),
        ("mxfp8", (2, 3, 5, 32), {}, True),
        ("mxfp8", (3, 32, 32), {"axis": 1}, False),
        ("fp8_row", (3, 5, 32), {"axis": (1, 2)}, False),
        (TILES, (8, 32), {"axis": (0, 1)}, True),
        (TILES, (3, 8, 32), {"axis": (1, 2)}, True),
        (TILES, (2, 3, 5, 8, 32), {"axis": (3, 4)}, True),
        (TILES, (8, 8, 32), {"axis": (0, 1)}, False),
    ],
)
def test_an_operand_has_rows_if_no_scale_or_byte_spans_them(scheme, shape, options, expected):
    assert buckets.is_matrix_of_rows(meta(scheme, *shape, **options)) is expected


@pytest.mark.parametrize("shape", [(3, 5, 64), (64,), (2, 0, 64), (7, 64)])
@pytest.mark.parametrize(
    ("scheme", "swizzle"),
    [("fp8", False), ("mxfp4", False), ("nvfp4", "rows"), (ZERO_POINTS, False)],
)
def test_a_matrix_has_the_same_values_in_rows(shape, scheme, swizzle):
    q = db.quantize(torch.randn(shape), scheme, swizzle=swizzle)
    matrix = buckets.as_matrix(q)
    assert matrix.axis == 1 and (matrix is q) == (len(shape) == 2)
    assert torch.equal(matrix.dequantize(), q.dequantize().reshape(-1, 64))
    assert torch.equal(buckets.as_matrix(q.dequantize()), q.dequantize().reshape(-1, 64))


def test_codes_or_scales_that_are_not_dense_become_a_matrix_too():
    q = db.quantize(torch.randn(3, 5, 64), "mxfp8")

    def swapped(t):
        return t.view(torch.uint8).transpose(0, 1).contiguous().transpose(0, 1).view(t.dtype)

    for data, scale in (swapped(q.data), q.scale), (q.data, swapped(q.scale)):
        matrix = buckets.as_matrix(db.QuantizedTensor(data, scale, "mxfp8"))
        assert torch.equal(matrix.dequantize(), q.dequantize().view(15, 64))


@pytest.mark.parametrize(
    ("start", "rows", "with_copies", "is_shared"),
    [
        (0, 3, True, True),
        (0, 5, True, True),
        (0, 11, False, True),
        (0, 12, False, False),
        (0, 6, True, False),
        (12, 9, False, True),
        (12, 10, False, False),
        (4, 5, False, True),
        (2, 5, False, False),
        (1, 3, False, False),
    ],
)
def test_memory_is_shared_if_it_is_aligned_and_has_room(start, rows, with_copies, is_shared):
    x = torch.arange(66.0)[start : start + 30].view(5, 6)
    y = buckets.resized_to_rows(x, rows, with_copies)
    assert (y.shape, y.stride(), y.data_ptr() % 16) == ((rows, 6), (6, 1), 0)
    assert (y.data_ptr() == x.data_ptr()) == is_shared
    kept = min(rows, 5) if is_shared else rows
    assert torch.equal(y[:kept], padded_by_copies(x, kept))


def test_alignment_goes_by_the_offset_and_by_the_address():
    on_meta = blank(40)[1:31].view(5, 6)
    assert buckets.resized_to_rows(on_meta, 5).storage_offset() == 0
    foreign = torch.from_numpy(torch.arange(40.0).numpy()[2:32]).view(5, 6)
    assert (
        foreign.storage_offset() == 0 and buckets.resized_to_rows(foreign, 5).data_ptr() % 16 == 0
    )


def test_the_result_has_dense_strides_and_is_the_operand_itself_if_that_has():
    x = torch.randn(300, 6)
    assert buckets.resized_to_rows(x, 300) is x
    for other in x.mT, x[:, :4], x[:1, :4], x.view(-1)[:6, None].mT:
        y = buckets.resized_to_rows(other, len(other))
        assert y.stride() == (other.shape[1], 1) and torch.equal(y, other)
    assert buckets.resized_to_rows(x[:5], 8).data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("fp8", {"axis": 0}),
        ("fp8_row", {}),
        ("nvfp4", {"swizzle": True}),
        (ZERO_POINTS, {}),
        (TILES, {"axis": (0, 1)}),
    ],
)
@pytest.mark.parametrize(("own_rows", "rows"), [(5, 3), (5, 8), (127, 129), (258, 128), (130, 130)])
def test_a_quantized_operand_keeps_its_values_and_may_repeat_its_last_row(
    scheme, options, own_rows, rows
):
    q = db.quantize(torch.randn(own_rows, 32) * torch.rand(own_rows, 1), scheme, **options)
    copied, filled = (
        buckets.resized_to_rows(q, rows, with_copies) for with_copies in (True, False)
    )
    assert torch.equal(copied.dequantize(), padded_by_copies(q.dequantize(), rows))
    assert torch.equal(filled.dequantize()[:own_rows], q.dequantize()[:rows])
    for y in copied, filled:
        assert (y.shape, y.axis, y.swizzled) == ((rows, 32), 1, q.swizzled)
        if q.swizzled:
            assert y.scale.shape == (math.ceil(rows / 128) * 128 * 4,)


def test_a_quantized_operand_is_copied_no_more_than_needed():
    plain, q = (db.quantize(torch.randn(300, 64), "mxfp8", swizzle=each) for each in (False, True))
    assert buckets.resized_to_rows(plain, 300, with_copies=True) is plain
    for rows in 200, 300:
        assert (
            buckets.resized_to_rows(q, rows, with_copies=True).scale.data_ptr()
            == q.scale.data_ptr()
        )
    assert buckets.resized_to_rows(q, 320).scale.data_ptr() == q.scale.data_ptr()
    first = buckets.first_rows(q, (100, 64))
    assert buckets.resized_to_rows(first, 300).scale.data_ptr() == q.scale.data_ptr()


def test_only_the_operands_at_the_given_places_are_resized():
    operands = x, w, _, residual = torch.randn(3, 5, 8), torch.ones(7, 8), None, torch.ones(15, 7)
    assert buckets.all_with_rows(operands, ()) is operands
    padded = buckets.all_with_rows(operands, (0, 2, 3))
    assert (padded[0].shape, padded[3].shape) == ((16, 8), (16, 7))
    assert padded[1] is w and padded[2] is None
    assert buckets.all_with_rows(operands, (3,), 4)[3].shape == (4, 7)
    assert buckets.all_with_rows((x[:1], residual), (0,))[0].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("shape", [(3, 43, 64), (128, 64), (64,), (2, 1, 3, 64)])
@pytest.mark.parametrize(("scheme", "swizzle"), [("fp8_row", False), ("mxfp4", "rows")])
def test_the_first_rows_are_what_quantizing_them_alone_gives(shape, scheme, swizzle):
    values = torch.randn(385, 64)
    first = values[: math.prod(shape[:-1])].view(shape)
    padded = db.quantize(values, scheme, swizzle=swizzle)
    y, expected = buckets.first_rows(padded, shape), db.quantize(first, scheme, swizzle=swizzle)
    assert (y.axis, y.scale.shape) == (expected.axis, expected.scale.shape)
    assert torch.equal(y.dequantize(), expected.dequantize())
    assert y.data.data_ptr() == padded.data.data_ptr()
    assert torch.equal(buckets.first_rows(values, shape), first)


def test_a_result_of_the_right_shape_stays_as_it_is():
    amax = torch.ones(())
    assert buckets.first_rows(amax, ()) is amax


def test_few_buckets_serve_every_size_and_pad_little():
    sizes = range(1, 4097)
    assert len({bucket(rows) for rows in sizes}) <= 32
    assert all(rows <= bucket(rows) <= max(128, 1.25 * rows) for rows in sizes)
    assert buckets.buckets_up_to(4096) == sorted({bucket(rows) for rows in sizes})


def bound(x, w):
    """The buffers that cuDNN would be given on b200."""
    with described.interpreting() as launches:
        _, run = next(described.cudnn_runs(db.graph(db.linear, x, w)._problem, ["b200"]))
        run((x, w, None, None, None), None)
    return list(launches[0].values())


def test_ready_operands_are_bound_with_no_copy():
    x, w = (db.quantize(torch.randn(128, 64), "mxfp4", swizzle=True) for _ in "xw")
    own = x.data, x.scale, w.data, w.scale
    assert [t.data_ptr() for t in bound(x, w)[:4]] == [t.data_ptr() for t in own]


def test_a_fused_output_feeds_the_next_product_with_no_pass_between():
    x, w = (db.quantize(torch.randn(n, 64), "mxfp8") for n in (200, 64))
    with described.interpreting():
        problem = db.graph(db.linear, x, w, out_scheme="mxfp8")._problem
        (y,) = next(described.cudnn_runs(problem, ["b200"]))[1]((x, w, None, None, None), None)
    assert [t.data_ptr() for t in bound(y, w)[:2]] == [y.data.data_ptr(), y.scale.data_ptr()]


def test_a_staged_view_is_bound_at_its_own_address():
    x = torch.ones(4, 8)
    (staged,) = staged_operands((x.to("meta"),))
    assert staged.then(lambda t: t[2:]).buffer((x,)).data_ptr() == x[2:].data_ptr()
