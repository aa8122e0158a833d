"""Quantized experts through torch's grouped operator, whose stand-in has torch's CUDA rules."""

import itertools

import dry_run
import pytest
import torch
from cases import E4M3, exact
from route_problems import assert_near, varied

import dtype_bridge as db
from dtype_bridge.graphs.routes.torch_experts import block_recipe, scaled_experts


@pytest.mark.parametrize(
    ("kind", "shape", "options", "recipe"),
    [
        ("mxfp8", (5, 64), {}, "BlockWise1x32"),
        ("mxfp4", (3, 5, 64), {}, "BlockWise1x32"),
        ("nvfp4", (5, 64), {}, "BlockWise1x16"),
        ("nvfp4", (3, 5, 64), {"batch_dims": 1}, "BlockWise1x16"),
        (db.Scheme("fp4", 16, "e4m3"), (5, 64), {}, "BlockWise1x16"),
        ("nvfp4", (5, 64), {"batch_dims": 1}, None),
        (db.Scheme("fp4", 32, "e4m3", global_scale=True), (5, 64), {}, None),
        ("mxfp8", (64, 64), {"axis": 0}, None),
        (db.Scheme("e4m3", (32, 32), "e8m0"), (64, 64), {}, None),
        (db.Scheme("e5m2", 32, "e8m0"), (5, 64), {}, None),
        ("fp8_row", (5, 64), {}, None),
        (E4M3, (5, 64), {}, None),
    ],
)
def test_only_the_blocks_of_torchs_grouped_kernels_have_a_recipe(kind, shape, options, recipe):
    assert block_recipe(varied(kind, *shape, **options)) == recipe


def assert_experts_multiply(x, w, ends, gpu):
    with dry_run.torch_on(gpu):
        y = scaled_experts(x, w, torch.tensor(ends, dtype=torch.int32))
    spans = itertools.pairwise([0, *ends])
    expected = [exact(x)[start:end] @ exact(w)[n].mT for n, (start, end) in enumerate(spans)]
    assert_near(y[: ends[-1]], torch.cat(expected), 2**-8)


@pytest.mark.parametrize(
    ("x_scheme", "w_scheme", "swizzle", "batch_dims"),
    [
        ("mxfp8", "mxfp8", False, 0),
        ("mxfp4", "mxfp4", True, 1),
        ("nvfp4", "nvfp4", True, 0),
        ("nvfp4", "nvfp4", False, 1),
        (db.Scheme("fp4", 16, "e4m3"), "nvfp4", False, 1),
    ],
)
def test_each_experts_block_scales_start_a_tile(x_scheme, w_scheme, swizzle, batch_dims):
    x = varied(x_scheme, 150, 384, swizzle=swizzle)
    w = varied(w_scheme, 4, 128, 384, batch_dims=batch_dims, swizzle=swizzle)
    assert_experts_multiply(x, w, [3, 3, 140, 145], "b200")


def test_row_scales_are_given_at_an_aligned_address():
    x = varied("fp8_row", 9, 64)[1:]
    assert_experts_multiply(x, varied("fp8_row", 3, 32, 64, batch_dims=1), [0, 5, 8], "h100")
