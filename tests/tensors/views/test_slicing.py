from unittest import mock

import pytest
import torch
from quantized_samples import can_swizzle, varied

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS
from dtype_bridge.tensors.views import shapes

every_preset = pytest.mark.parametrize("scheme", PRESETS)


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


@pytest.mark.parametrize(("size", "dim"), [(64, 0), (32, 1)])
def test_a_split_unswizzles_the_scales_once(size, dim):
    q = db.quantize(torch.randn(1024, 512), "nvfp4", swizzle=True)
    with mock.patch.object(shapes, "unswizzle_scales", wraps=shapes.unswizzle_scales) as unswizzle:
        parts = q.split(size, dim)
    assert unswizzle.call_count == 1
    assert torch.equal(torch.cat([part.dequantize() for part in parts], dim), q.dequantize())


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
        (lambda: Q.split([3, 3]), "add up"),
        (lambda: Q.chunk(0), "from 1 up"),
        (lambda: Q.chunk(2, 2), "not an axis"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.ArgumentError, match=message):
        call()
