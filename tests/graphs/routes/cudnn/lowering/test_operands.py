"""An operand's codes, scales and tensor cores, as every graph asks for them."""

import pytest
import torch
from cases import BF16, E4M3, meta
from route_problems import varied

import dtype_bridge as db
from dtype_bridge.graphs.gpus import Ability
from dtype_bridge.graphs.routes.cudnn.lowering.operands import (
    codes_of,
    grid_of,
    tensor_cores_for,
    upcast,
)
from dtype_bridge.graphs.routes.cudnn.staging import staged_at


@pytest.mark.parametrize(
    ("kind", "options", "summed_axes", "cores"),
    [
        (E4M3, {}, [-1], Ability.FP8),
        ("e5m2", {}, [1, 2], Ability.FP8),
        (torch.int8, {}, [-1], Ability.INT8),
        ("uint8", {}, [-1], Ability.INT8),
        ("fp8_row", {}, [-1], Ability.FP8),
        ("fp8_row", {}, [-2], None),
        ("fp8_row", {}, [1, 2], None),
        ("int8_row", {"axis": (1, 2)}, [1, 2], Ability.INT8),
        (db.Scheme("e4m3", 4), {}, [-1], None),
        (db.Scheme("e4m3", (2, -1)), {}, [-1], None),
        (db.Scheme("e4m3", (), "e8m0"), {}, [-1], None),
        ("e4m3fnuz", {}, [-1], None),
        (BF16, {}, [-1], None),
    ],
    ids=str,
)
def test_tensor_cores_take_codes_whose_scales_can_follow_the_sum(kind, options, summed_axes, cores):
    assert tensor_cores_for(varied(kind, 3, 6, 8, **options), summed_axes) is cores


@pytest.mark.parametrize("kind", [E4M3, "fp8_row", "mxfp4"])
def test_codes_are_the_operands_own_bytes(kind):
    x = varied(kind, 3, 32)
    codes = codes_of(staged_at(0, x)).value([x])
    assert codes.dtype == torch.uint8 and codes.data_ptr() == x.data.data_ptr()


def test_a_high_precision_operand_has_values_and_no_scales():
    x = staged_at(0, varied(BF16, 3, 32))
    assert codes_of(x) is x and upcast(x, BF16) is x and grid_of(x) is None


@pytest.mark.parametrize(
    ("scheme", "batch_dims", "name", "shape"),
    [
        ("fp8", 0, "scale", ()),
        ("fp8", 1, "scale", (3, 1, 1)),
        ("fp8_row", 0, "scale", (3, 5, 1)),
        ("nvfp4", 1, "global_scale", (3, 1, 1)),
    ],
)
def test_a_grid_is_one_number_or_has_all_the_operands_axes(scheme, batch_dims, name, shape):
    q = varied(scheme, 3, 5, 32, batch_dims=batch_dims)
    assert torch.equal(grid_of(staged_at(0, q), name).value([q]), getattr(q, name).view(shape))
    assert grid_of(staged_at(0, q), "zero_point") is None


def test_an_upcast_operand_is_dequantized_at_each_call():
    q = varied("nvfp4", 3, 32)
    values = upcast(staged_at(0, meta("nvfp4", 3, 32)), torch.float16)
    assert values.is_copied and torch.equal(values.value([q]), q.dequantize(torch.float16))
