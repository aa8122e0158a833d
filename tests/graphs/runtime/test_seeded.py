"""The random operands of the first-use check."""

import functools

import pytest
import torch
from cases import BF16, E4M3, exact, meta
from operator_calls import blank, problem_of

import dtype_bridge as db
from dtype_bridge.graphs.runtime.seeded import seeded_operands

CPU = torch.device("cpu")


def seeded(function, *operands, seed=0, **options):
    problem = problem_of(function, *operands, **options)
    operands = seeded_operands(problem, CPU, seed)
    assert problem.with_operands(operands) == problem
    return operands


def root_mean_square(x):
    return float(exact(x).square().mean().sqrt())


def test_operands_depend_on_the_seed_alone():
    problem, state = problem_of(db.linear, blank(3, 4), blank(5, 4)), torch.get_rng_state()
    x, w, *absent = seeded_operands(problem, CPU)
    generator = torch.Generator().manual_seed(0)
    assert torch.equal(x.flatten(), torch.randn(64, generator=generator)[:12])
    assert absent == [None] * 3 and not torch.equal(w[:3] * 2, x)
    assert torch.equal(seeded_operands(problem, CPU, seed=0)[1], w)
    assert not torch.equal(seeded_operands(problem, CPU, seed=1)[1], w)
    assert torch.equal(state, torch.get_rng_state())


def test_values_repeat_only_after_eight_times_a_prime():
    (x, *_), period = seeded(db.rms_norm, blank(140000)), 8 * (2**13 - 1)
    assert torch.equal(x[period:], x[:-period]) and len(x[:period].unique()) > 0.99 * period
    assert x.untyped_storage().nbytes() == 3 * period * 4


def test_strides_and_misalignment_are_those_of_the_problem():
    x = blank(100)[1:].as_strided((3, 5), (2, 11))
    own, *_ = seeded(db.rms_norm, x)
    assert (own.stride(), own.storage_offset()) == ((2, 11), 1)
    assert own.untyped_storage().nbytes() == 4 * (1 + 2 * 2 + 4 * 11 + 1)


@pytest.mark.parametrize(
    ("kind", "depth", "of_x", "of_w"),
    [
        (torch.float32, 100, 1, 0.1),
        (torch.float64, 1, 1, 1),
        (E4M3, 10000, 1, 4 * 2**-6),  # Four times the smallest normal number.
        (torch.int8, 100, 16, 16),
    ],
)
def test_plain_weights_shrink_with_the_depth_while_they_do_not_round_to_zero(
    kind, depth, of_x, of_w
):
    x = meta(kind, 60000 // depth, depth)
    sizes = [root_mean_square(operand) for operand in seeded(db.linear, x, x)[:2]]
    assert sizes == pytest.approx([of_x, of_w], rel=0.01)


@pytest.mark.parametrize(
    ("scheme", "middle", "spread"),
    [(db.Scheme("e4m3", 16), 0, 112), (db.Scheme("uint8", 16, zero_point=True), 127.5, 255 / 8),
     (db.Scheme("int8", 16), -0.5, 255 / 8)],
)  # fmt: skip
def test_codes_fill_their_range_under_scales_that_vary(scheme, middle, spread):
    _, w, *_ = seeded(db.linear, blank(1, 400), meta(scheme, 2000, 400))
    codes = w.data.float()
    assert float(codes.mean()) == pytest.approx(middle, abs=spread / 80)
    assert float(codes.std()) == pytest.approx(spread, rel=0.01)
    exponents = (w.scale * spread * 400**0.5).log2()
    assert [float(exponents.mean()), float(exponents.std())] == pytest.approx([0, 0.5], abs=0.01)
    if scheme.zero_point:
        assert float(w.zero_point.float().mean()) == pytest.approx(middle, abs=0.1)
        assert float(w.zero_point.float().std()) == pytest.approx(1, abs=0.1)


def test_a_global_scale_takes_the_size_and_no_scale_underflows():
    _, w, *_ = seeded(db.linear, blank(1, 1600), meta("nvfp4", 100, 1600))
    assert float(w.scale.float().median()) == 1
    assert 0.3 < root_mean_square(w) * 40 < 3
    _, w, *_ = seeded(db.linear, blank(1, 1600), meta(db.Scheme("e5m2", 16, "e4m3"), 2, 1600))
    assert w.scale.float().unique().tolist() == [2**-6]


@pytest.mark.parametrize(
    ("element", "bits", "count"), [("int4", 4, 5), ("int4", 4, 6), ("int3", 3, 13), ("e2m3", 6, 7)]
)
@pytest.mark.parametrize("axis", [0, 2])
def test_only_the_bits_after_the_last_code_are_zero(element, bits, count, axis):
    shape = (count, 3, 40) if axis == 0 else (3, 40, count)
    x, *_ = seeded(db.linear, meta(element, *shape, axis=axis), blank(2, shape[2]))
    rows = x.data.view(torch.uint8).movedim(axis, -1).flatten(0, 1).tolist()
    used_bits = functools.reduce(int.__or__, [int.from_bytes(bytes(row), "little") for row in rows])
    assert used_bits == 2 ** (bits * count) - 1


def test_an_expanded_operand_is_padded_too():
    q = meta("int4", 1, 5)
    expanded = q._with(data=q.data.expand(4, 3), shape=torch.Size([4, 5]))
    x, *_ = seeded(db.linear, expanded, blank(2, 5))
    assert x.data.stride() == (0, 1) and x.data.view(torch.uint8)[0, 2] < 16


def test_an_output_scale_and_offsets_are_not_random():
    x = blank(5, 8)
    scale = seeded(db.linear, x, x, out_dtype=E4M3, out_scale=3.0)[4]
    assert 8.9 < 448 * scale < 9
    offsets = seeded(db.grouped_linear, x, blank(2, 3, 8), blank(4, dtype=torch.int32)[::2])[2]
    assert offsets.tolist() == [1, 4]


@pytest.mark.parametrize("capacity", [768, 1024, 1536])
def test_the_first_use_check_has_nan_right_after_each_length(capacity):
    cache = meta("fp8_row", 4, 1, capacity, 64)
    graph = db.graph(
        db.attention, meta(BF16, 4, 2, 1, 64), cache, cache, lengths=meta(torch.int32, 4)
    )
    _, _, v, lengths, *_ = seeded_operands(graph._problem, torch.device("cpu"))
    assert 0 in lengths and all(length % 2 for length in lengths if length)
    is_unused = torch.arange(capacity) >= lengths[:, None]
    for part in v.data, v.scale:
        assert torch.equal(part.float().isnan().all(3)[:, 0], is_unused)
