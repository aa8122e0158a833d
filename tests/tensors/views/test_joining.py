import pytest
import torch
from helpers import (
    SCHEMES,
    assert_same_quantized,
)
from quantized_samples import (
    assert_holds,
    sample,
    shares_memory,
    varied,
)

import dtype_bridge as db
from dtype_bridge.tensors.views.joining import require_equal

ONE_BLOCK = db.Scheme("fp4", (), "e4m3", global_scale=True)


@pytest.mark.parametrize(
    ("scheme", "swizzle"),
    [*[(scheme, False) for scheme in [*SCHEMES, ONE_BLOCK]], ("nvfp4", True), ("mxfp8", True)],
    ids=str,
)
def test_a_stack_keeps_each_scale_as_batch_dims_does(scheme, swizzle):
    x = varied(3, 40, 64) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    alone = [db.quantize(entry, scheme, swizzle=swizzle) for entry in x]
    stacked = db.stack(alone)
    assert_same_quantized(stacked, db.quantize(x, scheme, swizzle=swizzle, batch_dims=1))
    for entry, expected in zip(stacked, alone, strict=True):
        assert_same_quantized(entry, expected)
    assert torch.equal(stacked.mT.dequantize(), torch.stack([q.dequantize().mT for q in alone]))


def test_q_k_and_v_fuse_under_one_global_scale():
    weights, x = [torch.randn(rows, 64) * rows for rows in (64, 16, 16)], torch.randn(5, 64)
    with pytest.raises(db.ArgumentError, match="same global_scale="):
        db.cat([db.quantize(w, "nvfp4") for w in weights])
    shared = max(w.abs().max() for w in weights) / (6 * 448)
    parts = [db.quantize(w, "nvfp4", global_scale=shared) for w in weights]
    assert_same_quantized(db.cat(parts), db.quantize(torch.cat(weights), "nvfp4"))
    separate = torch.cat([db.linear(x, part) for part in parts], 1)
    torch.testing.assert_close(db.linear(x, db.cat(parts)), separate)


Q = db.quantize(torch.ones(8, 64), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.cat([]), "one or more"),
        (lambda: db.cat(3), "one or more"),
        (lambda: db.cat([Q, Q[None]]), "one scheme, rank"),
        (lambda: db.cat([Q[None], Q]), "one scheme, rank"),
        (lambda: db.cat([Q, Q.mT]), "rank, axis"),
        (lambda: db.cat([Q.mT, Q]), "rank, axis"),
        (lambda: db.cat([Q, Q.to("meta")]), "and device"),
        (lambda: db.cat([Q[:4], Q], 1), "differ outside"),
        (lambda: db.cat([Q, Q[:, :32]]), "differ outside"),
        (lambda: db.cat([Q, Q], 2), "not an axis"),
        (lambda: db.stack([Q, Q], 3), "not an axis"),
        (lambda: db.stack([Q[:4], Q]), "one shape"),
        (lambda: db.stack([sample("fp8")]), "an axis or more"),
        (
            lambda: db.cat([sample(db.Scheme("e2m3", 6), 18)] * 2),
            "multiple of 12 values, and one has 18",
        ),
        (lambda: db.cat([sample("int4", 3)] * 2), "multiple of 2 values"),
        (lambda: db.cat([Q, torch.ones(8, 64)]), "QuantizedTensors"),
        (lambda: db.cat([Q, db.quantize(Q, "mxfp8")]), "one scheme"),
        (lambda: db.cat([Q[:, :16], Q], 1), "multiple of 32"),
        (lambda: db.cat([Q, Q[:4]], 1), "differ outside"),
        (lambda: db.stack([Q, Q[:4]]), "one shape"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        (db.Scheme("uint4", 4, zero_point=True), {"axis": 1}),
        (db.Scheme("e4m3", (4, 4)), {}),
        (db.Scheme("fp4", 4, "e8m0"), {"swizzle": True}),
        (db.Scheme("fp4", 4, "e4m3", True), {"scale": 0.5}),
        ("int8_row", {"scale": 0.125}),
        ("uint8", {"scale": 0.125, "zero_point": 99}),
    ],
    ids=str,
)
def test_joined_parts_hold_the_joined_values(scheme, options, dim):
    def part(size):
        shape = [3, 5, 7]
        shape[dim] = size
        return sample(scheme, *shape, **options)

    parts = [part(8), part(12), part(0), part(3), part(0)]
    joined = db.cat(iter(parts), dim)
    assert_holds(joined, torch.cat([q.dequantize() for q in parts], dim))
    assert joined.swizzled == parts[0].swizzled and not shares_memory(joined, parts[0])
    assert_holds(db.cat([part(0), part(0)], dim), part(0).dequantize())
    twins = [part(4), part(4), part(4)]
    for new_dim in dim, 3:
        assert_holds(
            db.stack(twins, new_dim), torch.stack([q.dequantize() for q in twins], new_dim)
        )


def test_an_empty_part_has_no_say_in_the_scales():
    q = sample("fp8", 3, 5)
    assert_holds(db.cat([sample("fp8", 0, 5), q]), q.dequantize())


def test_under_one_scale_for_bytes_the_axes_may_differ():
    first, second = (sample("int8", 3, 3, axis=axis, scale=0.25) for axis in (0, 1))
    assert_holds(db.cat([first, second]), torch.cat([first.dequantize(), second.dequantize()]))


@pytest.mark.parametrize(("scheme", "name"), [("fp8", "scale"), ("nvfp4", "global_scale")])
def test_batches_keep_their_scales_along_a_batch_axis_and_no_other(scheme, name):
    parts = [sample(scheme, 3, 5, 16, batch_dims=1) for _ in range(2)]
    values = [q.dequantize() for q in parts]
    assert_holds(db.cat(parts), torch.cat(values))
    for dim in 0, 1:
        assert_holds(db.stack(parts, dim), torch.stack(values, dim))
    for join, dim in (db.cat, 1), (db.stack, 2):
        with pytest.raises(db.ArgumentError, match=f"unequal values of {name}"):
            join(parts, dim)


def test_a_stack_of_swizzled_batches_tiles_each_matrix_as_before():
    for swizzle, tiles in (True, (2, 3, 4, 512)), ("rows", (2, 1024)):
        parts = [sample("mxfp4", 3, 4, 20, 32, swizzle=swizzle) for _ in range(2)]
        assert db.stack(parts).scale.shape == tiles


def test_dtypes_are_promoted_and_each_part_gets_its_gradient():
    x, y = torch.randn(3, 32).half(), torch.randn(5, 32).bfloat16().requires_grad_()
    joined = db.cat([db.quantize(x, "mxfp8")[:, :16], db.quantize(y, "mxfp8")[:, :16]])
    assert joined.dtype == torch.float32 and joined._links.shared == ()
    joined.dequantize().backward(torch.arange(8.0)[:, None].expand(8, 16))
    assert y.grad[:, 0].tolist() == [3, 4, 5, 6, 7]


def test_nan_equals_only_nan():
    first = torch.tensor([1, torch.nan])
    require_equal(first, [first, first.clone()], "unequal")
    require_equal(first.to("meta"), [first.to("meta")], "unequal")
    for other in [1, 2.0], [0, torch.nan], [2, torch.nan], [torch.nan, torch.nan]:
        with pytest.raises(db.ArgumentError, match="unequal"):
            require_equal(first, [first, torch.tensor(other)], "unequal")


@pytest.mark.slow
def test_a_compiled_join_checks_the_scales_when_it_runs():
    join = torch.compile(lambda *parts: db.cat(parts).dequantize(), backend="eager", fullgraph=True)
    first, second, other = (sample("fp8", 3, 5, scale=scale) for scale in (0.5, 0.5, 2))
    assert torch.equal(join(first, second), torch.cat([first.dequantize(), second.dequantize()]))
    with pytest.raises(RuntimeError, match="unequal values of scale"):
        join(first, other)
