"""What follows from the fields of a job."""

import pytest
import torch
from kernel_jobs import job_for

import dtype_bridge as db
from dtype_bridge.tensors.kernels.job import SIGN_BITS, Buffers, Job, TwoWayJob


def test_a_job_is_a_saturating_cast_unless_it_says_more():
    job = Job("int8", 8, 3, 5, 7, 1, 7)
    assert job.shape == (3, 5, 7)
    assert (job.rule, job.scale) == ("none", "float32")
    assert (job.find_global, job.saturate, job.swizzled) == (False, True, False)


@pytest.mark.parametrize(
    ("shape", "block", "fields", "expected"),
    [
        ((1, 3, 20000), (1, 16384), {}, False),
        ((1, 3, 20000), (1, 16385), {}, True),
        ((1, 300, 300), (128, 128), {}, False),
        ((1, 300, 300), (129, 65), {}, True),  # It takes 256 x 128.
        ((1, 300, 300), (3, 5), {}, False),
        ((1, 100, 100), (999, 999), {}, False),
        ((1, 3, 20000), (1, 20000), {"rule": "given"}, False),
        ((1, 3, 20000), (1, 20000), {"rule": "none"}, False),
        ((1, 3, 32), (1, 16), {"find_global": True}, True),
    ],
)
def test_a_global_scale_or_a_long_block_is_measured_first(shape, block, fields, expected):
    assert job_for("e4m3", shape, block, **fields).is_measured_first is expected


def test_shaped_buffers_are_views_with_codes_as_bytes():
    fp8 = torch.float8_e4m3fn
    given = Buffers(
        torch.zeros(120),
        torch.zeros(60, dtype=fp8),
        torch.zeros(15, dtype=fp8),
        torch.zeros(15, dtype=torch.int8),
        torch.ones(1),
    )
    shaped = given.shaped(job_for("fp4", (3, 5, 8), (1, 8)))
    assert [tuple(tensor.shape) for tensor in shaped[:5]] == [
        (3, 5, 8),
        (3, 5, 4),
        (15,),
        (15,),
        (),
    ]
    assert {tensor.dtype for tensor in shaped[1:4]} == {torch.uint8}
    assert [x.data_ptr() for x in shaped[:5]] == [x.data_ptr() for x in given[:5]]
    assert Buffers(*given[:2]).shaped(job_for("fp4", (3, 5, 8)))[2:] == (None,) * 4


def test_the_signs_are_transformer_engines():
    signs = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]
    assert sum(2**place for place, sign in enumerate(signs) if sign < 0) == SIGN_BITS


@pytest.mark.parametrize(
    ("scheme", "measured", "fits"),
    [
        (db.Scheme("e4m3"), "tensor", True),
        (db.Scheme("int8", -1), "row", True),
        (db.Scheme("fp4", 16, "e4m3", True), "tensor", True),
        (db.Scheme("fp4", -1, "e4m3", True), "row", False),
        (db.Scheme("fp4", (), "e4m3", True), "tensor", False),
        (db.Scheme("fp4", 32, "e8m0"), "", True),
        (db.Scheme("e4m3", 64), "", True),
        (db.Scheme("e4m3", (128, 128)), "", True),
        (db.Scheme("e4m3", (64, 128)), "", False),
        (db.Scheme("e4m3", (-1, -1)), "", False),
        (db.Scheme("e4m3", 8), "", False),
        (db.Scheme("e4m3", 256), "", False),
        (db.Scheme("e2m3", 32, "e8m0"), "", False),
        (db.Scheme("uint4", 32, zero_point=True), "", False),
    ],
    ids=str,
)
def test_which_schemes_are_measured_and_which_fit_the_two_way_kernel(scheme, measured, fits):
    job = TwoWayJob(scheme, scheme, swizzled=False, hadamard=1)
    assert (job.measured, job.fits_tiles) == (measured, fits)


def test_a_transform_has_to_fit_in_a_tile():
    scheme = db.Scheme("e4m3", 32)
    fitting = [size for size in (16, 64, 128) if TwoWayJob(scheme, scheme, False, size).fits_tiles]
    assert fitting == [16, 64]


@pytest.mark.parametrize(("stored_block", "fits"), [(16, True), (32, True), (64, False)])
def test_swizzled_scales_of_blocks_that_several_threads_share_do_not_fit(stored_block, fits):
    scheme, stored = (db.Scheme("int8", block, "e8m0") for block in (64, stored_block))
    assert TwoWayJob(scheme, stored, swizzled=True, hadamard=1).fits_tiles is fits
