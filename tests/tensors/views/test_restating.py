import pytest
from helpers import assert_same_quantized
from quantized_samples import assert_holds, can_swizzle, sample, varied

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.views.restating import (
    for_tensor_cores,
    only_subdivides_blocks,
    packed_along,
    tensor_core_scheme,
)


def e8m0(element, block):
    return db.Scheme(element, block, "e8m0")


@pytest.mark.parametrize(
    ("scheme", "with_block_scaling", "without"),
    [
        (e8m0("e4m3", 32), e8m0("e4m3", 32), e8m0("e4m3", 32)),
        (e8m0("e5m2", 96), e8m0("e5m2", 32), e8m0("e5m2", 32)),
        (e8m0("e4m3", 48), e8m0("e4m3", 48), e8m0("e4m3", 48)),
        (e8m0("e4m3", 16), e8m0("e4m3", 16), e8m0("e4m3", 16)),
        (e8m0("e4m3", 128), e8m0("e4m3", 32), db.Scheme("e4m3", 128)),
        (e8m0("e4m3", (128, 128)), e8m0("e4m3", 32), db.Scheme("e4m3", (128, 128))),
        (e8m0("e4m3", (5, 64)), e8m0("e4m3", 32), e8m0("e4m3", 32)),
        (e8m0("e4m3", (-1, 64)), e8m0("e4m3", 32), e8m0("e4m3", 32)),
        (e8m0("e4m3", -1), db.Scheme("e4m3", -1), db.Scheme("e4m3", -1)),
        (e8m0("e5m2", ()), db.Scheme("e5m2"), db.Scheme("e5m2")),
        (e8m0("fp4", 128), e8m0("fp4", 32), e8m0("fp4", 32)),
        (e8m0("fp4", -1), e8m0("fp4", -1), e8m0("fp4", -1)),
        (e8m0("int8", 128), e8m0("int8", 128), e8m0("int8", 128)),
        (db.Scheme("fp4", (16, 48), "e4m3", True), PRESETS["nvfp4"], PRESETS["nvfp4"]),
    ],
    ids=str,
)
def test_tensor_cores_get_their_own_blocks_or_else_float32_scales(
    scheme, with_block_scaling, without
):
    q = sample(scheme, 130, 200, swizzle=can_swizzle(scheme) and scheme.block != (-1,))
    for has_block_scaling, expected in (True, with_block_scaling), (False, without):
        assert tensor_core_scheme(scheme, has_block_scaling) == expected
        restated = for_tensor_cores(q, has_block_scaling)
        assert restated.scheme == expected and (restated is q) == (expected == scheme)
        assert_holds(restated, q.dequantize())


def test_float32_scales_are_left_as_they_are():
    q = sample("fp8_block", 5, 7).mT
    assert for_tensor_cores(q, True) is q


def test_transposed_tiles_are_cut_along_the_last_axis():
    q = sample(e8m0("fp4", (32, 64)), 2, 40, 70).mT
    restated = for_tensor_cores(q, True)
    assert (restated.scheme.name, restated.axis) == ("mxfp4", 2)
    assert_holds(restated, q.dequantize())


@pytest.mark.parametrize("element", ["fp4", "e2m3", "int3", "int8"])
@pytest.mark.parametrize("axes", [(1, 2), (2, 0)])
def test_tiles_are_packed_along_their_other_axis_as_if_quantized_so(element, axes):
    x = varied(3, 11, 13)
    q = db.quantize(x, db.Scheme(element, (4, 6)), axes)
    assert_same_quantized(
        packed_along(q, axes[0]), db.quantize(x, db.Scheme(element, (6, 4)), axes[::-1])
    )
    assert all(packed_along(q, axis) is q for axis in range(3) if axis != axes[0])


def test_only_tiles_with_two_axes_are_packed_again():
    for q in (
        sample("mxfp4", 5, 32, axis=0),
        sample(e8m0("fp4", (4, 1)), 5, 6),
        sample(e8m0("fp4", (4, 4)), 6),
    ):
        assert packed_along(q, 0) is q
    rows = sample(db.Scheme("int4", -1), 3, 4, 5, axis=(0, 2))
    assert packed_along(rows, 0) is rows


@pytest.mark.parametrize(
    ("block", "target", "axis", "expected"),
    [
        ((6, 8), e8m0("fp4", 4), 2, True),
        ((6, 8), e8m0("fp4", 8), 2, True),
        ((6, 8), e8m0("fp4", 3), 1, True),
        ((2, 8), e8m0("fp4", 2), 1, True),
        ((6, 8), e8m0("fp4", 4), 1, False),
        ((6, 8), e8m0("fp4", 16), 2, False),
        ((6, 8), e8m0("fp4", 1), 0, False),
        ((6, 8), e8m0("fp4", -1), 2, False),
        ((6, 8), e8m0("fp4", ()), 2, False),
        ((6, 8), e8m0("fp4", (2, 2)), 2, False),
        ((6, 8), e8m0("e4m3", 4), 2, False),
        ((6, -1), e8m0("fp4", 1), 2, False),
        ((6, 1), e8m0("fp4", 3), 1, False),
        (8, e8m0("fp4", 4), 2, False),
    ],
    ids=str,
)
def test_a_scheme_is_cut_from_tiles_of_its_types_that_its_blocks_divide(
    block, target, axis, expected
):
    assert only_subdivides_blocks(sample(e8m0("fp4", block), 2, 6, 8), target, axis) == expected
