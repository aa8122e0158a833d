"""Operations on a QuantizedTensor give what the same operations give on its decoded values."""

import copy
import math
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SCHEMES, assert_same_quantized, assert_same_values, raw
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS

every_preset = pytest.mark.parametrize("scheme", PRESETS)
CUTS = st.sampled_from([None, 0, 1, 2, 3, 16, 32, 64, 96, 128, 256, -1, -32, 999])


def varied(*shape):
    """Magnitudes differ along every axis, so that a scale in the wrong place shows."""
    x = torch.randn(shape)
    for n, size in enumerate(shape):
        x = x * 2 ** torch.randn(size).view(-1, *[1] * (len(shape) - n - 1))
    return x


def can_swizzle(scheme):
    scheme = PRESETS.get(scheme, scheme)
    return db.info(scheme.scale).bits == 8 and len(scheme.block) == 1


@st.composite
def quantized(draw):
    sizes = st.lists(st.sampled_from([1, 2, 3, 4, 32, 40, 128, 256]), min_size=1, max_size=4)
    shape = draw(sizes.filter(lambda shape: math.prod(shape) <= 140_000))
    scheme = draw(st.sampled_from(SCHEMES))
    axis = draw(st.sampled_from([len(shape) - 1] * 2 + list(range(len(shape)))))
    swizzle = can_swizzle(scheme) and draw(st.sampled_from([False, True, "rows"]))
    spare = len(shape) - 2 if len(scheme.block) == 2 else axis
    batch_dims = draw(st.integers(0, max(min(spare, axis, 1), 0))) * (shape[0] < 5)
    q = db.quantize(varied(*shape), scheme, axis, swizzle=swizzle, batch_dims=batch_dims)
    return q.mT if q.ndim - q.batch_dims > 1 and draw(st.booleans()) else q


@st.composite
def operations(draw, shape):
    dim = draw(st.integers(0, len(shape) - 1))
    kind = draw(
        st.sampled_from(["index"] * 4 + ["reshape"] * 3 + ["chunk", "split", "join", "copy"])
    )
    if kind == "index":
        item = st.builds(slice, CUTS, CUTS, st.sampled_from([None, None, None, 2])) | st.just(
            slice(None)
        )
        items = [draw(item | st.integers(-size, size - 1)) for size in shape[: dim + 1]]
        if draw(st.integers(0, 3)) == 0:
            items[-1] = torch.randint(
                -shape[dim], shape[dim], draw(st.sampled_from([(3,), (2, 2)]))
            )
        if draw(st.booleans()):
            items.insert(draw(st.integers(0, len(items))), None)
        return lambda t, _: t[(*items, ...)]
    if kind == "reshape":
        factor = math.gcd(shape[dim], draw(st.sampled_from([1, 2, 4, 32])))
        before, after = shape[:dim], shape[dim + 1 :]
        shapes = [
            (*before, factor, -1, *after),
            (*before, -1, factor, *after),
            (*before, -1, *after[1:]),
        ]
        new = draw(st.sampled_from([*shapes, (-1, shape[-1]), (-1,)]))
        return lambda t, _: t.reshape(new)
    if kind == "chunk":
        count = draw(st.integers(1, 4))
        return lambda t, _: t.chunk(count, dim)[-1]
    if kind == "split":
        size = draw(st.sampled_from([1, 32, 128]))
        return lambda t, module: module.cat(t.split(max(size, shape[dim] // 4), dim), dim)
    if kind == "join":
        verb = draw(st.sampled_from(["cat", "stack"]))
        return lambda t, module: getattr(module, verb)([t, t.clone()], dim)
    return lambda t, _: t.clone().contiguous()


@pytest.mark.slow
@settings(max_examples=8 * settings().max_examples)
@given(st.data())
def test_an_operation_is_exact_or_names_the_way_out(data):
    q = data.draw(quantized())
    for _ in range(2):
        operation = data.draw(operations(tuple(q.shape)))
        expected = operation(q.dequantize(), torch)
        try:
            q = operation(q, db)
        except db.ArgumentError as error:
            assert "dequantize" in str(error)
            return event("refused")
        assert_same_values(q.dequantize(), expected)
        # The constructor checks every shape and stride.
        fields = {key: value for key, value in vars(q).items() if not key.startswith("_")}
        assert_same_values(db.QuantizedTensor(**fields).dequantize(), expected)
        if not expected.dim() or not expected.numel():
            return


@every_preset
@pytest.mark.parametrize("form", ["plain", "transposed", "swizzled"])
def test_cuts_between_blocks_are_never_refused(scheme, form):
    q = db.quantize(varied(2, 384, 256), scheme, swizzle=form == "swizzled" and can_swizzle(scheme))
    q = q.mT if form == "transposed" else q
    x = q.dequantize()
    for operation in (
        lambda t: t[1, 128:, :128],
        lambda t: t[..., None, 128:256, :][0],
        lambda t: t.reshape(1, 2, *t.shape[1:]),
        lambda t: t.split([128, t.shape[2] - 128], 2)[1].contiguous(),
        lambda t: t[torch.tensor([1, 1, 0])],
    ):
        assert torch.equal(operation(q).dequantize(), operation(x))
    for dim in range(3):
        parts = q.split(128 if dim else 1, dim)
        assert torch.equal(db.cat(parts, dim).dequantize(), x)


@every_preset
def test_slices_and_reshapes_are_views(scheme):
    q = db.quantize(varied(256, 256), scheme, swizzle=can_swizzle(scheme))
    parts = [q[128:], q.chunk(2)[0], q.reshape(2, 128, 256), q.mT[:, :128], q.contiguous()]
    parts += [] if q.swizzled else [q[:, 128:]]
    copy, before = q.clone(), q.dequantize()
    x = q.copy_(db.quantize(varied(256, 256), scheme)).dequantize()
    expected = [x[128:], x[:128], x.reshape(2, 128, 256), x.mT[:, :128], x, x[:, 128:]]
    for part, values in zip(parts, expected, strict=False):
        assert torch.equal(part.dequantize(), values)
    assert torch.equal(copy.dequantize(), before) and not torch.equal(x, before)


@every_preset
def test_copy_keeps_the_addresses_in_and_out_of_inference_mode(scheme):
    with torch.inference_mode():
        frozen = db.quantize(varied(130, 256), scheme)
    for q in (frozen, db.quantize(varied(130, 256), scheme, swizzle=can_swizzle(scheme))):
        addresses, x = tree_map(torch.Tensor.data_ptr, q), varied(130, 256)
        assert q.copy_(x) is q
        assert vars(tree_map(torch.Tensor.data_ptr, q)) == vars(addresses)
        assert torch.equal(q.dequantize(), db.quantize(x, scheme).dequantize())


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "uint8", "fp8_block"])
def test_a_write_to_a_view_leaves_the_rest_alone(scheme):
    q = db.quantize(torch.randn(64, 64), scheme)
    before = q.dequantize()
    with pytest.raises(db.ArgumentError, match="shares its .*scale"):
        q[:32].copy_(db.quantize(torch.randn(32, 64) * 9, scheme))
    assert torch.equal(q.dequantize(), before)
    q[:32].copy_(before[32:])
    assert torch.equal(q.dequantize()[32:], before[32:])
    torch.testing.assert_close(q.dequantize()[:32], before[32:])


@pytest.mark.parametrize("again", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_copied_shards_still_know_that_they_share_a_scale(scheme, again):
    shards = db.quantize(torch.randn(64, 64), scheme).chunk(2)
    first, second = again(shards) if again is copy.deepcopy else map(again, shards)
    before = second.dequantize()
    first.copy_(before / 2)
    assert torch.equal(second.dequantize(), before)


def test_values_that_vanish_under_a_shared_scale_give_a_warning():
    q = db.quantize(torch.randn(64, 64), "nvfp4")
    with pytest.warns(UserWarning, match="keeps the global_scale"):
        q[:32].copy_(torch.randn(32, 64) * 1e-9)


def test_assignment_writes_through_a_view_and_at_indices():
    q, new = db.quantize(varied(8, 64), "mxfp4"), db.quantize(varied(2, 64), "mxfp4")
    expected = q.dequantize()
    q[3:5], expected[3:5] = new, new.dequantize()
    q[[7, 0]], expected[[7, 0]] = new, new.dequantize()
    assert torch.equal(q.dequantize(), expected)


@every_preset
def test_a_write_never_sends_the_gradient_to_values_that_are_gone(scheme):
    old, new = (torch.randn(256, 128, requires_grad=True) for _ in range(2))
    q = db.quantize(old, scheme)
    with pytest.raises(db.ArgumentError, match="gradient"):
        q[:128].copy_(new[:128])
    q.copy_(new)
    with torch.no_grad():  # As after an optimizer's step.
        q.copy_(new)
    q.dequantize().sum().backward()
    assert old.grad is None and torch.equal(new.grad, torch.ones(256, 128))


def test_swizzle_false_gives_plain_scales():
    q = db.quantize(varied(8, 64), "mxfp8")
    assert_same_quantized(q.swizzle().swizzle(False), q)


def test_slices_of_any_size_compile_to_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def tail(x):
        q = db.quantize(x, "mxfp8")
        return q[2 : len(x) - 1, :32].dequantize() + q[-1, 32:].dequantize()

    compiled = torch.compile(tail, backend=backend, fullgraph=True, dynamic=True)
    for x in [varied(rows, 64) for rows in (7, 9, 20)]:
        assert torch.equal(compiled(x), tail(x))
    assert len(graphs) == 1


def test_a_write_is_never_lost_and_never_reaches_half_of_a_tensor():
    q = db.quantize(varied(256, 64), "mxfp8")
    tiled, before = q.swizzle(), q.dequantize()
    with pytest.raises(db.ArgumentError, match="This is a copy"):
        tiled[5:9].copy_(q[:4])
    q.copy_(varied(256, 64))
    assert torch.equal(tiled.dequantize(), before)
    assert torch.equal(tiled.unswizzle().dequantize(), before)


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_stack_keeps_each_scale_as_batch_dims_does(scheme, swizzle):
    x = varied(3, 40, 64) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    swizzle = swizzle and can_swizzle(scheme)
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


@pytest.mark.slow
def test_two_processes_share_a_layer_between_them():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", ROOT / "examples/tensor_parallel.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ)
    assert done.stdout.count("matches") == 2, done.stderr


def test_a_batch_of_single_rows_shares_its_tiles():
    x = torch.randn(256, 1, 4096)
    q = db.quantize(x, "nvfp4", swizzle=True)
    assert q.nbytes == 256 * (2048 + 256) + 4
    assert torch.equal(raw(q.scale), raw(db.quantize(x[:, 0], "nvfp4", swizzle=True).scale))
    assert_same_quantized(db.quantize(x, "nvfp4").swizzle(), q)
    assert db.quantize(torch.ones(3, 40, 64), "nvfp4", swizzle="rows").scale.shape == (128 * 4,)


def test_tree_map_follows_the_shapes_of_the_leaves():
    q = db.quantize(varied(4, 8, 70), "mxfp4")
    for function in (lambda t: t[:2], lambda t: t[1], lambda t: t[None], lambda t: t[:, 3:]):
        assert torch.equal(tree_map(function, q).dequantize(), function(q.dequantize()))
    for other in (q, q.swizzle(), db.quantize(varied(8, 8), "fp8_row")):
        with pytest.raises(db.ArgumentError, match="Index, split or reshape"):
            tree_map(lambda t: t[..., 1:], other)


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "int4_group"])
def test_the_gradient_passes_straight_through(scheme):
    x = torch.randn(4, 256, requires_grad=True)
    weights = torch.randn(2, 256, 2)
    for module, t in ((db, db.quantize(x, scheme)), (torch, x)):
        y = module.stack([t[:2], t.reshape(2, 2, 256)[1]]).mT.clone()
        y = y.dequantize() if module is db else y
        (x.grad,) = torch.autograd.grad((y * weights).sum(), x)
        assert torch.equal(x.grad, weights.mT.reshape(4, 256))
    with torch.no_grad():
        plain = db.quantize(x, scheme)
    assert not plain.dequantize().requires_grad
    assert_same_values(db.quantize(x, scheme).dequantize().detach(), plain.dequantize())


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_block", "uint8"])
def test_the_operations_trace_whole(scheme):
    def step(x, other):
        q = db.quantize(x, scheme)
        joined = db.cat(q.chunk(2)[::-1]).reshape(2, 128, 256)
        other.copy_(db.stack([joined[1], joined[0].clone()])[0][:, :128].contiguous())
        return other.dequantize()

    torch.compiler.reset()
    x, compiled = varied(256, 256), torch.compile(step, fullgraph=True, backend="aot_eager")
    targets = [db.quantize(torch.ones(128, 128), scheme) for _ in "ab"]
    assert torch.equal(compiled(x, targets[0]), step(x, targets[1]))
    assert_same_quantized(*targets)


Q = db.quantize(torch.ones(8, 64), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q[:, 16:], "blocks of 32.* multiples of 32"),
        (lambda: Q[:, :5], "packs of 2"),
        (lambda: Q[:, 3], "takes slices"),
        (lambda: Q[8], "out of range"),
        (lambda: Q[[0, 9]], "out of range"),
        (lambda: Q[0, :, 0], "too many"),
        (lambda: Q[::-1], "positive"),
        (lambda: Q["a"], "integers, slices"),
        (lambda: Q.reshape(32, 16), "split its blocks"),
        (lambda: Q.reshape(7, -1), "cannot be reshaped"),
        (lambda: Q.split([3, 3]), "add up"),
        (lambda: Q.chunk(0), "from 1 up"),
        (lambda: Q.chunk(2, 2), "not an axis"),
        (lambda: Q.copy_(Q[:4]), "shape"),
        (lambda: Q.copy_(db.quantize(Q, "nvfp4")), "Convert it first"),
        (lambda: db.cat([]), "one or more"),
        (lambda: db.cat([Q, torch.ones(8, 64)]), "QuantizedTensors"),
        (lambda: db.cat([Q, db.quantize(Q, "mxfp8")]), "one scheme"),
        (lambda: db.cat([Q[:, :16], Q], 1), "multiple of 32"),
        (lambda: db.cat([Q, Q[:4]], 1), "differ outside"),
        (lambda: db.stack([Q, Q[:4]]), "one shape"),
        (lambda: db.quantize(torch.ones(4, 4), "fp8").swizzle(), "8-bit scales"),
        (lambda: db.quantize(torch.ones(4, 4), "nvfp4", batch_dims=2), "from 0 to 1"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()
