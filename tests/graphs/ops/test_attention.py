"""The attention operator, and its caches, pages, windows, softcaps and sinks on every route."""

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

pytestmark = pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
CAPACITY = 1100


def expected_of(q, k, v, lengths, causal):
    q, k, v = map(exact, (q, k, v))
    group, queries = q.shape[1] // k.shape[1], q.shape[2]
    y = torch.zeros(*q.shape[:3], v.shape[3], dtype=torch.float64)
    for entry, length in enumerate(lengths.tolist()):
        for query in range(queries):
            seen = {
                False: length,
                True: min(query + 1, length),
                "bottom_right": length - queries + query + 1,
            }[causal]
            if seen > 0:
                keys, values = (x[entry, :, :seen].repeat_interleave(group, 0) for x in (k, v))
                scores = keys @ q[entry, :, query, :, None] / q.shape[3] ** 0.5
                y[entry, :, query] = (scores.softmax(1) * values).sum(1)
    return y


def cache_of(scheme, lengths, size):
    """It is [batch, sequence, heads, size] in memory, and holds NaN past the lengths."""
    values = (
        torch.randn(len(lengths), CAPACITY, 2, size).mul(torch.rand(CAPACITY, 1, 1) + 0.5).to(BF16)
    )
    values = values.transpose(1, 2)
    cache = values if scheme is None else db.quantize(values, scheme)
    for entry, length in enumerate(lengths.tolist()):
        for part in (cache,) if scheme is None else (cache.data, cache.scale):
            if part.dim() == 4 and part.is_floating_point() and db.info(part).has_nan:
                part[entry, :, length:] = torch.nan
    return cache


def attended(query_scheme, scheme, queries, causal, context, device="cpu", size=64, **options):
    lengths = torch.tensor([CAPACITY - 77, 2, 0, 130])
    q = torch.randn(4, 4, queries, size, dtype=BF16)
    q = db.quantize(q, query_scheme) if query_scheme else q
    k, v = cache_of(scheme, lengths, size), cache_of(scheme, lengths, size)
    with context:
        moved = [x.to(device) for x in (q, k, v)]
        y = db.attention(*moved, causal, lengths=lengths.to(device), **options).cpu()
    expected = expected_of(q, k, v, lengths, causal)
    assert not y[expected == 0].any()
    return min(sqnr(expected[entry], y[entry]) for entry in (0, 1, 3))


@pytest.mark.parametrize("scheme", [None, "fp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize(
    ("queries", "causal"), [(1, False), (3, "bottom_right"), (3, True), (300, "bottom_right")]
)
def test_only_the_valid_keys_count_on_the_cpu(scheme, queries, causal):
    assert attended(None, scheme, queries, causal, contextlib.nullcontext()) > 45


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query_scheme", "scheme", "size", "least"),
    [
        (None, "fp8", 64, 40),
        (None, "int8_row", 40, 38),
        (None, "mxfp8", 96, 40),
        ("mxfp8", "nvfp4", 128, 40),
        ("fp8", "fp8", 64, 24),
    ],
)
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, "bottom_right"), (2, True)])
def test_the_decoding_kernel(triton_device, query_scheme, scheme, size, least, queries, causal):
    context = (
        dry_run.on("h100", compiles=False) if triton_device == "cpu" else contextlib.nullcontext()
    )
    assert (
        attended(
            query_scheme, scheme, queries, causal, context, triton_device, size, route="triton"
        )
        > least
    )


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize(
    ("gpu", "scheme", "queries", "causal"),
    [
        ("a100", None, 3, "bottom_right"),
        ("h100", "fp8", 1, False),
        ("b200", "fp8", 40, "bottom_right"),
    ],
)
@pytest.mark.filterwarnings("ignore:One of cuDNN's engines")  # A Python engine asks for the GPU.
def test_cudnn_reads_a_cache_where_it_lies(gpu, scheme, queries, causal):
    assert attended(scheme, scheme, queries, causal, dry_run.on(gpu), route="cudnn") > 20
    cache = meta(scheme or BF16, 4, 8000, 8, 128)
    cache = (
        db.QuantizedTensor(cache.data.transpose(1, 2), cache.scale, scheme, dtype=BF16)
        if scheme
        else cache.transpose(1, 2)
    )
    q, lengths = meta(scheme or BF16, 4, 32, queries, 128), meta(torch.int64, 4)
    support = db.graph(db.attention, q, cache, cache, causal, lengths=lengths, route="cudnn").check(
        gpu
    )
    assert support.staged_bytes < cache.nbytes / 10


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "query", "scheme", "status"),
    [
        ("a100", "fp8", "fp8", "emulated"),
        ("l40s", "fp8", "fp8", "native"),
        ("h100", "fp8", "fp8", "native"),
        ("b200", "fp8", "fp8", "native"),
        ("h100", BF16, "fp8_row", "emulated"),
        ("b200", "mxfp8", "mxfp8", "emulated"),
        ("rtx5090", BF16, "nvfp4", "emulated"),
    ],
)
def test_decoding_stages_little_with_lengths_or_with_a_slice(gpu, query, scheme, status):
    cache, q = meta(scheme, 8, 8, 16384, 128), meta(query, 8, 32, 1, 128)
    graphs = [db.graph(db.attention, q, cache, cache, lengths=meta(torch.int32, 8))]
    if scheme != "mxfp8":  # Without lengths, cuDNN's native kernel comes first.
        graphs.append(
            db.graph(db.attention, q, cache[:, :, :8000], cache[:, :, :8000], "bottom_right")
        )
    for graph in graphs:
        support = graph.check(gpu)
        assert support.status == status and support.staged_bytes < cache.nbytes / 50


def test_one_kernel_and_one_check_serve_every_length(empty_cache):
    q, cache = torch.randn(1, 2, 1, 64, dtype=BF16), db.quantize(torch.randn(1, 1, 300, 64), "fp8")
    with dry_run.on("h100") as launches:
        db.attention(q, cache, cache, lengths=torch.tensor([5]))
        launches.triton.clear()
        for length in 1, 16, 17, 300:
            db.attention(q, cache, cache, lengths=torch.tensor([length]))
    assert len(launches.triton) == 4 and len({kernel.hash for kernel in launches.triton}) == 1


def test_lengths_trace_and_pass_gradients():
    q, k, v = (torch.randn(2, 2, n, 8, dtype=torch.float64, requires_grad=True) for n in (2, 5, 5))
    lengths = torch.tensor([5, 3])

    def attend(q, k, v):
        return db.attention(q, k, v, "bottom_right", lengths=lengths)

    assert torch.autograd.gradcheck(attend, (q, k, v))
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, k, v), expected_of(q, k, v, lengths, "bottom_right"))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        (torch.tensor([9, 1]), "from 0 to the 8 keys"),
        (torch.tensor([-1, 1]), "from 0"),
        (torch.ones(2), "int32 or int64"),
        (torch.ones(2, 2, dtype=torch.int32), r"shape \[2\]"),
        ([1, 2], "must be a torch.Tensor"),
    ],
)
def test_wrong_lengths_are_refused(lengths, message):
    x = torch.ones(2, 1, 8, 8)
    with pytest.raises(db.ArgumentError, match=message):
        db.attention(x, x, x, lengths=lengths)


LENGTHS, PAGE, SINKS = [301, 2, 0], 16, torch.tensor([2.0, -1.0, 4.0, 0.0])
OPTIONS = [{}, {"window": 70}, {"softcap": 1.5}, {"sinks": SINKS}, {"window": 1, "sinks": SINKS}]


def query_by_query(q, k, v, causal, window=None, softcap=None, sinks=None, lengths=LENGTHS):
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

    expected = query_by_query(q, stored(k), stored(v), causal, **options)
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
def test_pages_and_score_rules_are_right_on_the_cpu(scheme, queries, causal, options):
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
def test_pages_and_score_rules_are_right_in_triton(
    triton_device, scheme, queries, causal, has_pages, options
):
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
def test_pages_and_score_rules_are_right_in_cudnn(gpu, queries, options):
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
def test_with_no_cache_score_rules_trace_and_pass_gradients(options):
    q, k, v = (torch.randn(1, heads, 3, 4).double().requires_grad_() for heads in (4, 2, 2))
    sinks = SINKS.double().requires_grad_() if "sinks" in options else None

    def attend(q, k, v, sinks):
        return db.attention(q, k, v, True, **options | {"sinks": sinks})

    assert torch.autograd.gradcheck(attend, (q, k, v, sinks))
    torch.compiler.reset()  # torch 2.11 would reuse the graph of a dict with fewer keys.
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    expected = query_by_query(q, k, v, True, lengths=[3], **options | {"sinks": sinks})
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
