"""The two-way kernels, interpreted, against the reference on a matrix and on its transpose."""

import math

import dry_run
import pytest
import scipy.linalg
import torch
from helpers import assert_same_values
from kernel_jobs import (
    UNWRITTEN,
    buffers_for,
    job_for,
    varied,
)

import dtype_bridge as db
from dtype_bridge.tensors.kernels import (
    gpu_two_way,
    reference,
)
from dtype_bridge.tensors.kernels.job import OneWay, TwoWayJob

pytestmark = pytest.mark.slow
SIGNS = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]  # TransformerEngine's.
NVFP4 = db.Scheme("fp4", 16, "e4m3", global_scale=True)
SQUARE_NVFP4 = db.Scheme("fp4", (16, 16), "e4m3", global_scale=True)
MXFP8 = db.Scheme("e4m3", 32, "e8m0")


def summable(shape):
    """Values whose sums are exact, so that the order of a transform's additions does not matter."""
    by_row = torch.randint(-3, 3, (shape[0], 1)).exp2()
    return torch.randint(-100, 100, shape) * by_row * torch.randint(-2, 2, (shape[1],)).exp2()


def transformed(transpose, size):
    if size == 1:
        return transpose
    signs = torch.tensor(SIGNS * 4)[:size, None]
    matrix = signs * torch.from_numpy(scipy.linalg.hadamard(size)).float() / math.sqrt(size)
    padded = torch.nn.functional.pad(transpose, (0, -transpose.shape[1] % size))
    return (padded.reshape(-1, size) @ matrix).view(len(transpose), -1)


def block_of(scheme, shape):
    height, width = (1, *scheme.block)[-2:] if scheme.block else shape
    return height, shape[1] if width == -1 else width


def one_way(matrix, two_way_job, seed):
    """Returns what the reference gives, with its scales as the job stores them."""
    scheme, stored, swizzled, _ = two_way_job
    rows, columns = matrix.shape
    height, width = block_of(scheme, matrix.shape)
    rule = "up" if seed and db.info(scheme.scale).bits == 8 else None
    job = job_for(
        scheme.element,
        (1, rows, columns),
        (height, width),
        scheme.scale,
        rule,
        find_global=scheme.global_scale,
    )
    buffers = buffers_for(matrix.contiguous(), job, seed=seed)
    reference.quantize(buffers, job)
    scale = buffers.scale.view(math.ceil(rows / height), -1)
    if stored.scale != scheme.scale:
        scale = db.decode(scale, scheme.scale)
    if stored.block != scheme.block:
        for_each_value = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
        scale = for_each_value[:rows, : columns : stored.block[0]].contiguous()
    if swizzled:
        scale = db.swizzle_scales(scale)
    elif stored.block == (128,):
        scale = scale.mT.contiguous().mT
    return OneWay(buffers.data, scale, buffers.global_scale, buffers.seed)


def assert_both_ways(x, job, seeds=(None, None), capability=800, wants_columns=True):
    expected = [one_way(x.float(), job, seeds[0])]
    if wants_columns:
        expected.append(one_way(transformed(x.float().mT, job.hadamard), job, seeds[1]))
    results = [
        OneWay(
            *[None if part is None else torch.full_like(part, UNWRITTEN) for part in way[:3]],
            way.seed,
        )
        for way in expected
    ]
    with dry_run.triton_on("cpu", capability):
        assert gpu_two_way.try_quantizing(x, results[0], results[1] if wants_columns else None, job)
    for result, wanted in zip(results, expected, strict=True):
        for name in ("global_scale", "scale", "data"):
            if getattr(wanted, name) is not None:
                assert_same_values(getattr(result, name), getattr(wanted, name))


@pytest.mark.parametrize(
    ("scheme", "stored", "swizzled", "shape"),
    [
        (db.Scheme("e5m2"), None, False, (70, 129)),
        (db.Scheme("int8", -1), None, False, (129, 70)),
        (db.Scheme("int4", 64), None, False, (71, 128)),
        (db.Scheme("e4m3", (32, 32)), None, False, (97, 75)),
        (db.Scheme("e4m3", 128, "e8m0"), db.Scheme("e4m3", 128), False, (139, 257)),
        (db.Scheme("e4m3", (128, 128), "e8m0"), MXFP8, True, (257, 160)),
        (MXFP8, None, True, (128, 97)),
        (NVFP4, None, True, (65, 64)),
        (SQUARE_NVFP4, NVFP4, True, (133, 147)),
        (SQUARE_NVFP4, None, False, (33, 80)),
    ],
    ids=str,
)
def test_both_directions_equal_the_reference(scheme, stored, swizzled, shape):
    x = varied(shape, torch.bfloat16)
    x[:32, :32] = 0
    assert_both_ways(x, TwoWayJob(scheme, stored or scheme, swizzled, hadamard=1))


@pytest.mark.parametrize(
    ("scheme", "size", "shape"),
    [(NVFP4, 16, (81, 70)), (db.Scheme("e4m3", -1), 4, (72, 35)), (MXFP8, 64, (70, 35))],
    ids=str,
)
def test_the_columns_go_through_the_signed_transform_and_each_direction_has_its_seed(
    scheme, size, shape
):
    x = summable(shape[::-1]).mT
    assert_both_ways(x, TwoWayJob(scheme, scheme, False, size), seeds=(2**40 + 1, 77))


def test_a_transform_of_two_values_gives_their_sum_and_difference():
    x = torch.zeros(6, 5)
    x[::2] = varied((3, 5))  # With a zero beside it, each value is rounded only once.
    scheme = db.Scheme("e4m3", 32)
    assert_both_ways(x, TwoWayJob(scheme, scheme, False, hadamard=2))


@pytest.mark.parametrize("scheme", [db.Scheme("e4m3", -1), MXFP8, NVFP4], ids=str)
def test_nan_and_infinity_spoil_only_their_blocks(scheme):
    x = varied((40, 210))[:, ::3]
    x[3, 40], x[35, 2] = math.nan, -math.inf
    assert_both_ways(x, TwoWayJob(scheme, scheme, False, 1), capability=1000)


def test_one_tile_alone_stores_the_global_scale_and_the_columns_may_be_left_out():
    scheme = db.Scheme("int4", 128, "e4m3", global_scale=True)
    assert_both_ways(varied((5, 70)), TwoWayJob(scheme, scheme, False, 1), wants_columns=False)
