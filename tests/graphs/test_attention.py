"""Attention over a cache with lengths, on every route, and the memory that attention takes."""

import contextlib

import dry_run
import pytest
import torch
from cases import BF16, exact, meta
from helpers import python_with_peak, sqnr

import dtype_bridge as db
from dtype_bridge.graphs.ops import sdpa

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


def test_the_mask_of_views_equals_torchs_lower_right_mask():
    from torch.nn.attention.bias import causal_lower_right

    q, k, v = torch.randn(2, 4, 37, 16), torch.randn(2, 2, 90, 16), torch.randn(2, 2, 90, 24)
    expected = sdpa._fused(q, k, v, 0.25, causal_lower_right(37, 90))
    torch.testing.assert_close(db.attention(q, k, v, "bottom_right"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "db.attention(x[:, :, 16:], x, x, 'bottom_right')",
        "db.attention(x, x, db.quantize(x, 'mxfp8', axis=-2), True)",
        "db.attention(x, x, x[..., :16], True)",
        "db.attention(x, x, x, True, lengths=torch.tensor([len(x[0, 0]) - 1]))",
    ],
)
def test_memory_grows_with_the_sequence_and_not_with_its_square(call):
    peak = python_with_peak(f"""
        import torch, dtype_bridge as db
        x = torch.randn(1, 1, 64, 32)
        {call}
        x = torch.randn(1, 1, 16384, 32)
        print(peak_bytes_of(lambda: {call}))
    """)
    assert int(peak) < 16384**2 / 2  # The scores would take 4 bytes each.
