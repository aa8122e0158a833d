"""Pages, windows, softcaps and sinks on every route, against a loop over the queries."""

import contextlib
import itertools
from unittest import mock

import cudnn
import dry_run
import pytest
import torch
from cases import BF16, exact, meta
from helpers import sqnr

import dtype_bridge as db
from dtype_bridge.graphs.ops import sdpa
from dtype_bridge.graphs.runtime.seeded import seeded_operands

pytestmark = pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
LENGTHS, PAGE, SINKS = [301, 2, 0], 16, torch.tensor([2.0, -1.0, 4.0, 0.0])
OPTIONS = [{}, {"window": 70}, {"softcap": 1.5}, {"sinks": SINKS}, {"window": 1, "sinks": SINKS}]


def expected_of(q, k, v, causal, window=None, softcap=None, sinks=None, lengths=LENGTHS):
    q, k, v = map(exact, (q, k, v))
    y, (batch, heads, queries, size) = torch.zeros_like(q), q.shape
    for entry, head, query in itertools.product(range(batch), range(heads), range(queries)):
        own = query + (lengths[entry] - queries if causal == "bottom_right" else 0)
        start = max(own + 1 - window, 0) if window else 0
        seen = slice(start, max(min(own + 1, lengths[entry]), 0))
        scores = k[entry, head // 2, seen] @ q[entry, head, query] / size**0.5
        weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
        total = weights.sum() + (0 if sinks is None else sinks[head].exp())
        if len(scores):
            y[entry, head, query] = weights @ v[entry, head // 2, seen] / total
    return y


def paged(x, table):
    """Whatever is not a valid key is NaN."""
    pages = torch.full((int(table.max()) + 1, 2, PAGE, x.shape[3]), torch.nan, dtype=x.dtype)
    for entry, length in enumerate(LENGTHS):
        for key in range(length):
            pages[table[entry, key // PAGE], :, key % PAGE] = x[entry, :, key]
    return pages


def agreement(scheme, queries, causal, options, context, device="cpu", has_pages=True, route=None):
    q, (k, v) = (
        torch.randn(3, 4, queries, 64, dtype=BF16),
        torch.randn(2, 3, 2, 1024, 64, dtype=BF16),
    )

    def stored(x):
        return db.quantize(x, scheme) if scheme else x

    expected = expected_of(q, stored(k), stored(v), causal, **options)
    given = options | {"lengths": torch.tensor(LENGTHS)}
    if has_pages:
        table = given["block_table"] = torch.randperm(192).view(3, 64)
        k, v = paged(k, table), paged(v, table)
        table[1:, 1:] = -7  # They lie past the lengths.
    given |= {"q": q, "k": stored(k), "v": stored(v)}
    given = {name: x.to(device) if hasattr(x, "to") else x for name, x in given.items()}
    with context:
        y = db.attention(**given, is_causal=causal, route=route).cpu()
    assert not y[expected == 0].any()
    return min(sqnr(expected[entry], y[entry]) for entry in (0, 1))


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
@pytest.mark.parametrize(
    ("scheme", "queries", "causal"),
    [(None, 1, "bottom_right"), ("mxfp4", 130, "bottom_right"), ("fp8_row", 5, True)],
)
def test_on_the_cpu(scheme, queries, causal, options):
    assert agreement(scheme, queries, causal, options, contextlib.nullcontext()) > 45


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
@pytest.mark.parametrize(
    ("scheme", "queries", "causal", "has_pages"),
    [
        (None, 1, "bottom_right", True),
        ("mxfp4", 40, "bottom_right", True),
        ("fp8_row", 5, True, False),
    ],
)
def test_the_triton_kernel(triton_device, scheme, queries, causal, has_pages, options):
    is_real = triton_device != "cpu"
    context = contextlib.nullcontext() if is_real else dry_run.on("h100", compiles=False)
    found = agreement(scheme, queries, causal, options, context, triton_device, has_pages, "triton")
    assert found > 38


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize(
    ("gpu", "queries", "options"),
    [("a100", 1, {}), ("b200", 1, {}), ("h100", 5, {"window": 70}), ("b200", 5, {"sinks": SINKS})],
)
@pytest.mark.filterwarnings("ignore:One of cuDNN's engines")
def test_cudnns_graphs(gpu, queries, options):
    assert agreement(None, queries, "bottom_right", options, dry_run.on(gpu), route="cudnn") > 38


@pytest.mark.slow
def test_the_kernel_reads_no_page_outside_the_cache(triton_device):
    memory = torch.full((9, 2, PAGE, 64), torch.nan, dtype=BF16, device=triton_device)
    cache = memory[3:6].normal_()
    q = torch.ones(1, 2, 1, 64, dtype=BF16, device=triton_device)
    table = torch.tensor([[1, -2, 4, 2**40]], device=triton_device)
    unchecked = mock.patch("dtype_bridge.graphs.ops.attention.Attention.check_values")
    with unchecked, dry_run.on("h100") if triton_device == "cpu" else contextlib.nullcontext():
        y = db.attention(q, cache, cache, lengths=table[:, 3], block_table=table, route="triton")
    assert y.isfinite().all()


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.compiles
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
@pytest.mark.parametrize(
    ("scheme", "queries", "options"),
    [
        (BF16, 1, {}),
        (BF16, 1, {"block_table": meta(torch.int32, 8, 512)}),
        (BF16, 1, {"window": 128, "softcap": 30.0, "sinks": meta(BF16, 32)}),
        ("nvfp4", 1, {"block_table": meta(torch.int32, 8, 512)}),
        ("fp8_row", 128, {}),
    ],
)
def test_a_cache_is_read_where_it_lies(gpu, scheme, queries, options):
    cache = meta(scheme, *((4096, 8, 16, 128) if "block_table" in options else (8, 8, 8192, 128)))
    q, lengths = meta(BF16, 8, 32, queries, 128), meta(torch.int32, 8)
    graph = db.graph(db.attention, q, cache, cache, "bottom_right", lengths=lengths, **options)
    assert graph.check(gpu).staged_bytes < cache.nbytes / 20


@pytest.mark.parametrize("options", OPTIONS[1:], ids=lambda options: "+".join(options))
def test_with_no_cache_they_trace_and_pass_gradients(options):
    q, k, v = (torch.randn(1, heads, 3, 4).double().requires_grad_() for heads in (4, 2, 2))
    sinks = SINKS.double().requires_grad_() if "sinks" in options else None

    def attend(q, k, v, sinks):
        return db.attention(q, k, v, True, **options | {"sinks": sinks})

    assert torch.autograd.gradcheck(attend, (q, k, v, sinks))
    torch.compiler.reset()  # torch 2.11 would reuse the graph of a dict with fewer keys.
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    expected = expected_of(q, k, v, True, lengths=[3], **options | {"sinks": sinks})
    torch.testing.assert_close(compiled(q, k, v, sinks), expected)


ONE, TABLE = torch.tensor([9]), torch.tensor([[0, 2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_table": TABLE}, "needs lengths"),
        ({"block_table": TABLE, "lengths": ONE}, "names the page 2"),
        ({"block_table": TABLE, "lengths": ONE + 8}, "the 16 keys"),
        ({"block_table": TABLE[:, :0], "lengths": ONE}, "cannot be empty"),
        ({"window": 4}, "needs is_causal"),
        ({"window": 0, "is_causal": True}, "from 1"),
        ({"softcap": 0}, "positive"),
        ({"sinks": SINKS}, "each of the 1 heads"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    x = torch.ones(1, 1, 8, 8)
    with pytest.raises(db.ArgumentError, match=message):
        db.attention(x, x, x, **options)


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


@pytest.mark.slow
@pytest.mark.driver
def test_plans_that_the_vendors_bar_are_not_taken():
    def graph_of(queries, **options):
        q, cache = meta(BF16, 4, 16, queries, 128), meta(BF16, 4, 4, 2048, 128)
        lengths = meta(torch.int32, 4)
        return db.graph(db.attention, q, cache, cache, "bottom_right", lengths=lengths, **options)

    assert (
        graph_of(128, route="cudnn").check("h100").engine != 9 or cudnn.backend_version() >= 92500
    )
    (node,) = graph_of(1).to_cudnn("b200").nodes
    assert node.inputs["q"].dim[2] > 1
    is_barred = 91900 <= cudnn.backend_version() <= 92500 and cudnn.backend_version() != 92401
    assert graph_of(1, window=64).check("b200").route == "triton" or not is_barred


def test_an_old_torch_is_given_two_query_rows():
    q, k = torch.randn(1, 2, 1, 8), torch.randn(1, 1, 5, 8)
    spy = mock.Mock(wraps=sdpa.functional.scaled_dot_product_attention)
    with (
        mock.patch.object(sdpa.compat, "may_get_one_query_wrong", return_value=True),
        mock.patch.object(sdpa.functional, "scaled_dot_product_attention", spy),
    ):
        y = db.attention(q, k, k, True)
    assert spy.call_args.args[0].shape[2] == 2
    torch.testing.assert_close(y, k[:, :, :1].expand(q.shape))
