"""What the two-way kernels are specialised on, and how they are launched."""

from unittest import mock

import pytest
import torch

import dtype_bridge as db
from dtype_bridge.tensors.kernels import gpu, gpu_two_way, triton_two_way
from dtype_bridge.tensors.kernels.job import OneWay, TwoWayJob

NVFP4 = db.Scheme("fp4", 16, "e4m3", global_scale=True)


def outputs(seed=None, scale=None):
    scale = torch.empty(7) if scale is None else scale
    return OneWay(torch.empty(5), scale, torch.empty(()), seed)


def launched(
    scheme, stored=None, hadamard=1, swizzled=False, x=None, by_rows=None, by_columns=None
):
    """Returns the config and the launches."""
    x = torch.empty(130, 300) if x is None else x
    job = TwoWayJob(scheme, stored or scheme, swizzled, hadamard)
    with mock.patch.object(gpu, "try_launching", return_value="the answer") as launching:
        assert gpu_two_way.try_quantizing(x, by_rows or outputs(), by_columns, job) == "the answer"
    return launching.call_args.args[1:]


@pytest.mark.parametrize(
    ("scheme", "stored", "tile", "block", "stored_block", "piece"),
    [
        (NVFP4, None, 64, (1, 16), (1, 16), 16),
        (db.Scheme("fp4", (16, 16), "e4m3", True), NVFP4, 64, (16, 16), (1, 16), 16),
        (db.Scheme("e4m3", 64), None, 64, (1, 64), (1, 64), 32),
        (db.Scheme("e4m3", 128, "e8m0"), db.Scheme("e4m3", 32, "e8m0"), 128, (1, 128), (1, 32), 32),
        (db.Scheme("e4m3", (128, 128)), None, 128, (128, 128), (128, 128), 32),
        (db.Scheme("e4m3", -1), None, 64, (1, 64), (1, 2**30), 32),
        (db.Scheme("e4m3"), None, 64, (64, 64), (2**30, 2**30), 32),
    ],
    ids=str,
)
def test_a_tile_holds_whole_blocks_in_pieces_of_at_most_32(
    scheme, stored, tile, block, stored_block, piece
):
    config, launches = launched(scheme, stored)
    assert (config.tile, config.block_height, config.block_width) == (tile, *block)
    assert (config.stored_height, config.stored_width) == stored_block
    codes = config.codes
    assert (codes.flat, codes.size, codes.pieces * piece) == (True, piece, tile * tile)
    programs, warps = {64: (24, 4), 128: (6, 16)}[tile]
    for launch in launches:
        assert (launch.grid, launch.options["num_warps"]) == ((programs,), warps)
        assert launch.options["enable_fp_fusion"] is False


@pytest.mark.parametrize(("shape", "programs"), [((128, 128), 4), ((129, 257), 24), ((384, 5), 12)])
def test_the_tiles_cover_whole_squares_of_128(shape, programs):
    _, (launch,) = launched(db.Scheme("e4m3", 32), x=torch.empty(shape))
    assert (launch.kernel, launch.grid) == (triton_two_way.quantize, (programs,))


def test_the_config_has_the_jobs_transform_rule_and_storage():
    plain, _ = launched(NVFP4)
    assert (plain.hadamard_stages, plain.codes.rule, plain.codes.swizzled) == (0, "nearest", False)
    assert (plain.stores_float32, plain.codes.find_global, plain.measured) == (
        False,
        True,
        "tensor",
    )
    other, _ = launched(NVFP4, hadamard=32, swizzled=True, by_rows=outputs(seed=torch.tensor([1])))
    assert (other.hadamard_stages, other.codes.rule, other.codes.swizzled) == (5, "up", True)
    widened, _ = launched(db.Scheme("e4m3", 128, "e8m0"), db.Scheme("e4m3", 128))
    assert widened.stores_float32 and not widened.codes.scale.has_zero


def test_each_direction_brings_its_outputs_and_the_strides_of_its_scales():
    x, scheme = torch.empty(9, 40, dtype=torch.bfloat16).mT, db.Scheme("e4m3", 32)
    by_rows, by_columns = outputs(torch.tensor([1]), torch.empty(5, 3).mT), outputs()
    config, (launch,) = launched(scheme, x=x, by_rows=by_rows, by_columns=by_columns)
    values, *rest = launch.arguments
    assert (values.dtype, values.data_ptr()) == (torch.int16, x.data_ptr())
    assert rest == [
        *by_rows[:3],
        None,
        by_rows.seed,
        1,
        3,
        *by_columns[:3],
        None,
        None,
        0,
        0,
        40,
        9,
        1,
        40,
        config,
    ]
    _, (launch,) = launched(scheme, x=x.float())
    assert launch.arguments[0].dtype == torch.float32
    assert launch.arguments[8:15] == (None, None, None, None, None, 0, 0)


@pytest.mark.parametrize(
    ("scheme", "hadamard", "sizes"), [(db.Scheme("e4m3", -1), 1, (130, 300)), (NVFP4, 16, (1, 1))]
)
def test_each_direction_is_measured_into_its_own_zeros(scheme, hadamard, sizes):
    _, (measuring, quantizing) = launched(scheme, hadamard=hadamard, by_columns=outputs())
    _, of_rows, of_columns, *geometry = measuring.arguments
    assert measuring.kernel is triton_two_way.measure and geometry[:4] == [130, 300, 300, 1]
    assert (of_rows.tolist(), of_columns.tolist()) == ([0] * sizes[0], [0] * sizes[1])
    assert quantizing.arguments[4] is of_rows and quantizing.arguments[11] is of_columns
    _, (measuring, _) = launched(scheme, hadamard=hadamard)
    assert measuring.arguments[2] is None


def test_without_a_transform_both_directions_share_the_tensors_maximum():
    _, (measuring, quantizing) = launched(NVFP4, by_columns=outputs())
    _, of_rows, of_columns, *_ = measuring.arguments
    assert of_columns is None
    assert quantizing.arguments[4] is quantizing.arguments[11] is of_rows
