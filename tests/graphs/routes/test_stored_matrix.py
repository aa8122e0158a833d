"""Which weights the weight-only kernels read in place, and what they are told of them."""

import pytest
import torch
from route_problems import varied

import dtype_bridge as db
from dtype_bridge.graphs.routes.stored_matrix import stored_matrix


def contiguous(w):
    return w._with(data=w.data.contiguous(), scale=w.scale.contiguous())


@pytest.mark.parametrize(
    ("scheme", "shape", "options", "sizes", "block"),
    [
        ("int4_group", (6, 300), {}, (1, 6, 300), (1, 128)),
        ("fp8_row", (6, 40), {}, (1, 6, 40), (1, 40)),
        ("fp8_block", (130, 300), {}, (1, 130, 300), (128, 128)),
        ("fp8", (3, 6, 40), {}, (3, 6, 40), (6, 40)),
        ("fp8", (3, 6, 40), {"batch_dims": 1}, (3, 6, 40), (6, 40)),
        ("mxfp4", (3, 6, 64), {}, (3, 6, 64), (1, 32)),
        ("mxfp8", (64, 5), {"axis": 0}, (1, 64, 5), (32, 1)),
    ],
)
def test_the_sizes_and_the_block_are_counted_in_values(scheme, shape, options, sizes, block):
    stored = stored_matrix(contiguous(varied(scheme, *shape, **options)))
    assert (stored.experts, stored.rows, stored.depth) == sizes
    assert (stored.block_rows, stored.block_depth) == block


@pytest.mark.parametrize(
    ("scheme", "batch_dims", "global_scales", "one_scale", "zero_point"),
    [
        ("nvfp4", 0, 1, False, False),
        ("nvfp4", 1, 3, False, False),
        ("fp8", 1, 0, False, False),
        ("uint8", 0, 0, True, True),
    ],
)
def test_it_tells_which_scales_the_experts_share(
    scheme, batch_dims, global_scales, one_scale, zero_point
):
    stored = stored_matrix(varied(scheme, 3, 6, 32, batch_dims=batch_dims))
    assert stored.global_scales == global_scales
    assert (stored.one_scale, stored.zero_point, stored.swizzled) == (one_scale, zero_point, False)


def test_it_names_the_types_of_codes_and_scales():
    stored = stored_matrix(varied("nvfp4", 6, 32))
    assert (stored.element.name, stored.scale.name) == ("float4_e2m1fn", "float8_e4m3fn")


@pytest.mark.parametrize(
    ("shape", "swizzle", "is_read"),
    [
        ((5, 32), True, True),
        ((3, 5, 32), True, True),
        ((3, 128, 32), "rows", True),
        ((3, 256, 32), "rows", True),
        ((3, 64, 128), "rows", False),
        ((3, 129, 32), "rows", False),
    ],
)
def test_swizzled_scales_are_read_if_each_expert_starts_a_tile(shape, swizzle, is_read):
    stored = stored_matrix(varied("mxfp8", *shape, swizzle=swizzle))
    assert (stored is not None and stored.swizzled) == is_read


@pytest.mark.parametrize(
    ("scheme", "shape", "options"),
    [
        ("int4_group", (128, 6), {"axis": 0}),
        (db.Scheme("int7", 8), (3, 16, 6), {"axis": 1}),
        ("mxfp8", (64, 6), {"axis": 0, "swizzle": True}),
        ("mxfp8", (3, 64, 6), {"axis": 1, "swizzle": True}),
        ("fp8_row", (2, 6, 8), {"axis": 0}),
        ("fp8", (6, 8), {"batch_dims": 1}),
    ],
)
def test_a_weight_that_runs_along_another_axis_is_not_read(scheme, shape, options):
    assert stored_matrix(contiguous(varied(scheme, *shape, **options))) is None


def test_a_plain_or_strided_weight_is_not_read():
    assert stored_matrix(torch.ones(6, 8)) is None
    assert stored_matrix(varied("fp8", 6, 8).mT) is None
