"""Which ways to multiply a GPU has for a pair of operands."""

import pytest
import torch
from cases import BF16, E4M3, meta

import dtype_bridge as db
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import Side
from dtype_bridge.graphs.routes.cudnn.lowering.methods import is_int4_groups, multiplications
from dtype_bridge.graphs.routes.cudnn.staging import staged_at
from dtype_bridge.graphs.runtime.route import Upcast


def side(kind, *shape, is_weight=True, k_axis=-1, **options):
    return Side("w", staged_at(0, meta(kind, *shape, **options)), k_axis, (), is_weight)


def methods(x, *weights, gpu="b200"):
    return " ".join(
        each.blank_description().name for each in multiplications(x, weights, find_gpu(gpu))
    )


@pytest.mark.parametrize(
    ("gpu", "x", "w", "expected"),
    [
        ("a100", BF16, BF16, "dense"),
        ("a100", "uint8", "int8_row", "int8 dense"),
        ("a100", "int8", "int8_row", "int8 upcast_on_load dense"),
        ("a100", "fp8", "fp8_row", "upcast_on_load dense"),
        ("l40s", E4M3, "e5m2", "fp8 upcast_on_load dense"),
        ("l40s", "fp8", "int8", "upcast_on_load dense"),
        ("l40s", BF16, "fp8_row", "upcast_on_load dense"),
        ("l40s", "fp8_row", torch.float16, "upcast_on_load dense"),
        ("l40s", torch.float32, "fp8_row", "dense"),
        ("l40s", BF16, "int4_group", "upcast_on_load dense"),
        ("l40s", "int4_group", BF16, "dense"),
        ("h100", "fp8_group", "fp8_block", "fp8_blocks dense"),
        ("h100", "fp8_block", "fp8_block", "fp8_blocks dense"),
        ("h100", "fp8_group", "fp8_group", "dense"),
        ("h100", "fp8_row", "fp8_block", "dense"),
        ("h100", "fp8_group", db.Scheme("e4m3", (128, 256)), "dense"),
        ("h100", db.Scheme("int8", 128), "fp8_block", "dense"),
        ("h100", db.Scheme("e4m3", 128, "e8m0"), "fp8_block", "dense"),
        ("b200", "fp8_group", "fp8_block", "dense"),
        ("h100", "mxfp8", "mxfp8", "dense"),
        ("b200", "nvfp4", "nvfp4", "block_scaled dense"),
        ("b200", "mxfp8", db.Scheme("e5m2", (128, 128), "e8m0"), "block_scaled dense"),
        ("b200", "mxfp8", db.Scheme("e4m3", -1, "e8m0"), "block_scaled dense"),
        ("b200", "mxfp8", db.Scheme("e4m3", 96, "e8m0"), "block_scaled dense"),
        ("b200", "mxfp8", db.Scheme("e4m3", 33, "e8m0"), "dense"),
        ("b200", "mxfp8", db.Scheme("e4m3", 16, "e8m0"), "dense"),
        ("b200", "mxfp8", db.Scheme("e4m3", (), "e8m0"), "dense"),
        ("b200", "mxfp8", "mxfp4", "dense"),
        ("b200", "mxfp4", "nvfp4", "dense"),
        ("b200", "mxfp6", "mxfp6", "dense"),
        ("b200", BF16, "nvfp4", "dense"),
    ],
    ids=str,
)
def test_the_native_way_comes_first_and_an_upcast_in_memory_last(gpu, x, w, expected):
    assert methods(side(x, 4, 256, is_weight=False), side(w, 384, 256), gpu=gpu) == expected


@pytest.mark.parametrize(
    ("scheme", "shape", "options", "is_native"),
    [
        ("mxfp8", (64,), {}, True),
        ("mxfp8", (3, 5, 64), {}, True),
        ("mxfp8", (3, 64, 5), {"axis": 1, "k_axis": -2}, True),
        ("mxfp8", (64, 64), {"axis": 0}, False),
        ("mxfp8", (64, 64), {"k_axis": -2}, False),
        (db.Scheme("e4m3", -1, "e8m0"), (64, 64), {"axis": (0, 1)}, False),
        (db.Scheme("e4m3", (32, 32), "e8m0"), (64, 64), {"k_axis": -2}, False),
        (db.Scheme("e4m3", (32, 32), "e8m0"), (64, 64), {"axis": (1, 0)}, False),
        (db.Scheme("e4m3", (32, 32), "e8m0"), (64, 5, 64), {"axis": (0, 2)}, False),
    ],
    ids=str,
)
def test_block_scaling_needs_blocks_that_run_along_k(scheme, shape, options, is_native):
    found = methods(side("mxfp8", 4, 64), side(scheme, *shape, **options))
    assert found == ("block_scaled dense" if is_native else "dense")


@pytest.mark.parametrize(
    ("shape", "is_native"),
    [
        ((1, 128, 256), True),
        ((2, 128, 256), False),
        ((64, 256), False),
        ((129, 256), False),
        ((128, 192), False),
    ],
)
def test_fp8_blocks_need_one_weight_of_whole_blocks(shape, is_native):
    found = methods(side("fp8_group", 4, shape[-1]), side("fp8_block", *shape), gpu="h100")
    assert found == ("fp8_blocks dense" if is_native else "dense")


@pytest.mark.parametrize(
    ("scheme", "shape", "expected"),
    [
        ("int4_group", (5, 384), True),
        ("int4_group", (5, 64), False),
        ("int4_group", (5, 129), False),
        ("int4_group", (2, 5, 128), False),
        (db.Scheme("int4", 64), (5, 128), False),
        (db.Scheme("int4", 256), (5, 256), False),
        (db.Scheme("int4", 128, zero_point=True), (5, 128), False),
        (db.Scheme("int8", 128), (5, 128), False),
        ("fp8_group", (5, 128), False),
    ],
    ids=str,
)
def test_cudnn_dequantizes_int4_only_in_whole_groups_of_128(scheme, shape, expected):
    assert is_int4_groups(side(scheme, *shape)) == expected


@pytest.mark.parametrize(
    ("depth", "expected"), [(48, "upcast_on_load dense"), (8, "dense"), (17, "dense")]
)
def test_codes_are_upcast_on_load_only_in_rows_of_16_bytes(depth, expected):
    assert methods(side(BF16, 4, depth), side("fp8_row", 5, depth)) == expected


def test_two_weights_have_only_the_ways_that_they_share():
    x = side("fp8", 4, 32)
    assert methods(x, side("fp8", 5, 32), side("fp8_row", 5, 32)) == "fp8 upcast_on_load dense"
    assert methods(x, side("fp8", 5, 32), side("int8", 5, 32)) == "upcast_on_load dense"
    assert methods(x, side("fp8", 5, 32), side("mxfp8", 5, 32)) == "dense"


@pytest.mark.parametrize(
    ("gpu", "kind", "name"),
    [
        ("a100", BF16, "bfloat16"),
        ("a100", "int8", "int8"),
        ("h100", "fp8", "FP8"),
        ("h100", "fp8_block", "block FP8"),
        ("b200", "mxfp4", "MXFP4"),
    ],
)
def test_a_native_way_names_its_type_and_only_fp8_blocks_need_cublas(gpu, kind, name):
    x = side(kind, 128, 128)
    graph = next(multiplications(x, [x], find_gpu(gpu))).blank_description()
    assert (graph.upcast, graph.reason) == (Upcast.NONE, f"The GPU multiplies in {name}.")
    assert graph.cublas_only == (kind == "fp8_block")


def test_the_other_ways_say_where_they_upcast():
    found = list(multiplications(side(BF16, 4, 32), [side("fp8", 5, 32)], find_gpu("h100")))
    assert [each.upcast for each in found] == [Upcast.IN_REGISTERS, Upcast.IN_MEMORY]
    assert all(
        each.reason.endswith("upcast to bfloat16.") and not each.cublas_only for each in found
    )
