"""A problem: what a kernel depends on, with no tensor."""

import dataclasses

import pytest
import torch
from cases import BF16, meta
from operator_calls import blank, problem_of, refusal

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.arithmetic import Product
from dtype_bridge.graphs.ops.operator import Output
from dtype_bridge.graphs.runtime.problem import checked_outputs, span_of, spec_of, summary


def layer(rows=5, columns=7, depth=32, scheme="nvfp4", **options):
    return problem_of(db.linear, meta(BF16, rows, depth), meta(scheme, columns, depth), **options)


@pytest.mark.parametrize(
    ("shape", "strides", "span"),
    [
        ((), (), 1),
        ((3, 5), (5, 1), 15),
        ((4, 6), (3, 20), 110),
        ((7, 3), (0, 1), 3),
        ((0, 4), (9, 1), 4),
    ],
)
def test_a_span_reaches_to_the_last_element(shape, strides, span):
    assert span_of(shape, strides) == span


@pytest.mark.parametrize(("start", "offset"), [(0, 0), (16, 0), (48, 0), (1, 1), (8, 1), (17, 1)])
def test_a_sample_has_the_strides_and_is_as_aligned(start, offset):
    x = torch.zeros(200, dtype=torch.int8).as_strided((3, 5), (2, 20), start)
    with torch.inference_mode():
        sample = spec_of(x).sample()
    assert (sample.dtype, sample.shape, sample.stride()) == (torch.int8, (3, 5), (2, 20))
    assert sample.is_meta and not sample.is_inference() and spec_of(sample) == spec_of(x)
    assert (sample.storage_offset(), sample.untyped_storage().nbytes()) == (offset, offset + 85)


@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4", "uint8"])
def test_a_quantized_sample_has_each_of_the_tensors(scheme):
    q = db.quantize(torch.ones(3, 32), scheme).mT
    sample = spec_of(q).sample()
    assert (sample.scheme, sample.shape, sample.axis) == (q.scheme, q.shape, q.axis)
    for name in "data", "scale", "global_scale", "zero_point":
        ours, theirs = getattr(sample, name), getattr(q, name)
        assert ours is None if theirs is None else ours.is_meta and ours.stride() == theirs.stride()


def test_a_negated_view_is_refused():
    with refusal("Call resolve_neg()."):
        spec_of(torch.ones(3)._neg_view())


def test_a_summary_names_the_axis_of_any_blocks():
    operands = None, blank(3, 5), meta("fp8", 3, 5), meta("mxfp8", 32, 5, axis=0)
    texts = ["nothing", "float32[3, 5]", "fp8[3, 5]", "mxfp8[32, 5] along axis 0"]
    assert [summary(x) for x in operands] == texts


def test_operands_are_on_the_device_of_the_first():
    x = torch.ones(3, 5)
    assert checked_outputs(*call_of(db.linear, x, x)[:3]) == [Output((3, 3), torch.float32)]
    with refusal("w is on meta, but the input is on cpu."):
        checked_outputs(*call_of(db.linear, x, x.to("meta"))[:3])


def test_problems_are_equal_frozen_values_that_work_things_out_once():
    problem = layer(residual=meta(BF16, 5, 7))
    assert {problem: 1}[layer(residual=meta(BF16, 5, 7))] and problem != layer()
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.options = None
    x, w, _, residual, _ = problem.samples
    assert problem.sample_named("residual") is residual
    assert problem.sample_named("bias") is problem.sample_named("sinks") is None
    assert problem.factors == [x, w] and problem.products == [Product(x, w)]
    assert problem.outputs == [Output((5, 7), BF16)] and problem.row_operands == (0, 3)
    assert problem.bucketed is problem.bucketed


def test_a_bucket_rounds_the_rows_up_and_leaves_an_empty_problem_alone():
    assert layer(5).bucketed == layer(8) and layer(5).resized_to_rows(77) == layer(77)
    empty = layer(5, 0)
    assert empty.bucketed is empty


@pytest.mark.parametrize(
    ("sizes", "is_empty"),
    [((1, 1, 1), False), ((0, 7, 32), True), ((5, 0, 32), True), ((5, 7, 0), True)],
)
def test_a_problem_is_empty_if_any_axis_is(sizes, is_empty):
    assert layer(*sizes, scheme=BF16).is_empty is is_empty


@pytest.mark.parametrize(("size", "fits"), [(2**31 - 1, True), (2**31, False), (2**32, False)])
def test_an_axis_fits_32_bits_up_to_the_largest_int32(size, fits):
    assert layer(rows=size).fits_32_bits is layer(columns=size).fits_32_bits is fits


def test_a_key_tells_all_problems_apart_and_a_family_all_but_their_rows():
    def with_weight(**options):
        return problem_of(db.linear, meta(BF16, 5, 32), meta("nvfp4", 7, 32, **options))

    different = [layer(), layer(columns=8), layer(scheme="mxfp4"), layer(activation="relu")]
    different += [layer(bias=meta(BF16, 7)), with_weight(axis=0), with_weight(swizzle=True)]
    assert len({problem.family for problem in different}) == len(different)
    assert len({problem.key for problem in [*different, layer(300)]}) == len(different) + 1
    assert layer(300).family == layer().family and layer().key == layer().key
    assert "0x" not in layer().key + layer().family


def test_a_problem_prints_its_operands_activation_and_output():
    assert str(layer(scheme="fp8")) == "linear(bfloat16[5, 32], fp8[7, 32]) -> bfloat16[5, 7]"
    fused = layer(scheme=BF16, activation="relu", out_scheme="fp8", out_scale=2, return_amax=True)
    assert str(fused) == "linear(bfloat16[5, 32], bfloat16[7, 32], relu) -> fp8[5, 7]"
