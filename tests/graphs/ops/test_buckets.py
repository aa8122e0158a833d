"""Operands cut and padded to the rows that kernels are built for."""

import described
import torch

import dtype_bridge as db
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.routes.cudnn.staging import staged_operands
from dtype_bridge.tensors.row_buckets import bucket


def test_few_buckets_serve_every_size_and_pad_little():
    sizes = range(1, 4097)
    assert len({bucket(rows) for rows in sizes}) <= 32
    assert all(rows <= bucket(rows) <= max(128, 1.25 * rows) for rows in sizes)
    assert buckets.buckets_up_to(4096) == sorted({bucket(rows) for rows in sizes})


def bound(x, w):
    """The buffers that cuDNN would be given on b200."""
    with described.interpreting() as launches:
        _, run = next(described.cudnn_runs(db.graph(db.linear, x, w)._problem, ["b200"]))
        run((x, w, None, None, None), None)
    return list(launches[0].values())


def test_ready_operands_are_bound_with_no_copy():
    x, w = (db.quantize(torch.randn(128, 64), "mxfp4", swizzle=True) for _ in "xw")
    own = x.data, x.scale, w.data, w.scale
    assert [t.data_ptr() for t in bound(x, w)[:4]] == [t.data_ptr() for t in own]


def test_a_fused_output_feeds_the_next_product_with_no_pass_between():
    x, w = (db.quantize(torch.randn(n, 64), "mxfp8") for n in (200, 64))
    with described.interpreting():
        problem = db.graph(db.linear, x, w, out_scheme="mxfp8")._problem
        (y,) = next(described.cudnn_runs(problem, ["b200"]))[1]((x, w, None, None, None), None)
    assert [t.data_ptr() for t in bound(y, w)[:2]] == [y.data.data_ptr(), y.scale.data_ptr()]


def test_a_staged_view_is_bound_at_its_own_address():
    x = torch.ones(4, 8)
    (staged,) = staged_operands((x.to("meta"),))
    assert staged.then(lambda t: t[2:]).buffer((x,)).data_ptr() == x[2:].data_ptr()
