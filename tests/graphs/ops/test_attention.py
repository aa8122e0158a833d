"""The attention operator, and its caches, pages, windows, softcaps and sinks on every route."""

import contextlib
from unittest import mock

import cudnn
import dry_run
import pytest
import torch
from cases import BF16, E4M3, exact, meta
from helpers import sqnr
from operator_calls import (
    ask,
    assert_parts_match,
    attention_by_queries,
    blank,
    computed,
    outputs_of,
    refusal,
    regions_of,
)
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops import sdpa
from dtype_bridge.graphs.ops.attention import ATTENTION, Precision, precision_of
from dtype_bridge.graphs.ops.operator import Output

F16, F32, F64 = torch.float16, torch.float32, torch.float64


def heads_of(queries, keys, dtype=F64):
    """Five sequences, with nine heads of q on three of k and v."""
    shapes = (5, 9, queries, 4), (5, 3, keys, 4), (5, 3, keys, 7)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("kinds", "axes", "expected"),
    [
        ((F16, F16, F16), (3, 3, 3), Precision.HALF),
        ((F32, F32, F32), (3, 3, 3), None),
        ((BF16, "fp8", "fp8"), (3, 3, 3), None),
        (("fp8", E4M3, "fp8"), (3, 3, 3), Precision.FP8),
        ((torch.float8_e5m2, "e5m2", "e5m2"), (3, 3, 3), Precision.FP8),
        (("fp8", "fp8", "e5m2"), (3, 3, 3), None),
        (("fp8", "fp8", BF16), (3, 3, 3), None),
        (("fp8", "fp8_row", "fp8"), (3, 3, 3), None),
        (("int8", "int8", "int8"), (3, 3, 3), None),
        (("mxfp8",) * 3, (3, 3, 3), Precision.MXFP8),
        (("mxfp8",) * 3, (3, 3, 2), Precision.MXFP8),
        (("mxfp8",) * 3, (3, 3, 1), None),
        (("mxfp8",) * 3, (2, 3, 3), None),
        (("mxfp8",) * 3, (3, 2, 3), None),
        (("mxfp4", "mxfp8", "mxfp8"), (3, 3, 3), None),
    ],
)
def test_kernels_take_half_precision_fp8_under_one_scale_and_mxfp8(kinds, axes, expected):
    operands = [meta(kind, 1, 2, 32, 32, axis=axis) for kind, axis in zip(kinds, axes, strict=True)]
    assert precision_of(*operands) is expected


def test_a_scale_for_each_sequence_is_not_one_scale():
    assert precision_of(*[meta("fp8", 2, 2, 8, 8, batch_dims=1)] * 3) is None


def test_the_output_has_qs_dtype_or_bfloat16_and_the_head_size_of_v():
    q, k, v = (
        blank(300, 6, 5, 301, dtype=F16),
        meta("fp8", 300, 3, 5, 301),
        meta(E4M3, 300, 3, 5, 9),
    )
    assert outputs_of(db.attention, q, k, v, "bottom_right") == [Output((300, 6, 5, 9), F16)]
    assert outputs_of(db.attention, q.to(E4M3), k, v)[0].dtype == BF16
    assert outputs_of(db.attention, q, k, v, out_dtype=F32)[0].dtype == F32
    call = call_of(db.attention, q, k, v)
    assert ATTENTION.fixed_sizes(call.operands) == [(6, 301), (3, 301), (3, 9)]
    assert ask("depth", call) == 1


def test_a_cache_may_be_just_as_long_as_the_queries():
    q, lengths = blank(1, 1, 5, 8), blank(1, dtype=torch.int32)
    assert outputs_of(db.attention, q, q, q, "bottom_right", lengths=lengths)[0].shape == q.shape


def test_a_low_precision_call_may_round_its_probabilities_as_q_is():
    x = meta(BF16, 1, 1, 8, 8)
    assert ask("tolerance", call_of(db.attention, x, x, x)) == 0
    tolerance = ask("tolerance", call_of(db.attention, meta("fp8", 1, 1, 8, 8), x, x))
    assert tolerance == pytest.approx(2**-3 * 2 / 3)


def test_it_is_bare_with_no_cache_window_softcap_or_sinks():
    x = meta(BF16, 1, 1, 8, 8)
    call = call_of(db.attention, x, x, x, True)
    assert ask("is_bare", call) and ATTENTION.is_bare(call.options, ask("padded", call))
    extras = {"lengths": meta(torch.int32, 1), "window": 3, "softcap": 2, "sinks": blank(1)}
    for name, value in extras.items():
        assert not ask("is_bare", call_of(db.attention, x, x, x, True, **{name: value}))


def test_with_no_lengths_no_values_are_checked():
    q, k, v = heads_of(3, 6)
    torch.testing.assert_close(db.attention(q, k, v), attention_by_queries(q, k, v, False))


def test_a_scale_replaces_the_root_of_the_head_size():
    q, k, v = heads_of(3, 6)
    expected = functional.scaled_dot_product_attention(q, k, v, scale=0.3, enable_gqa=True)
    y = computed(call_of(db.attention, q, k.to(F64), v, scale=0.3))
    assert y.is_contiguous()
    torch.testing.assert_close(y, expected)
    assert computed(call_of(db.attention, q.float(), k.to(E4M3), v.to(E4M3))).dtype == F32


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "options"),
    [
        (3, 6, False, {"sinks": torch.randn(9)}),
        (131, 140, "bottom_right", {"window": 5}),
        (131, 130, True, {}),
        (200, 20, True, {}),
        (131, 131, True, {"window": 3}),
        (9, 4, True, {"window": 2}),
        (3, 9, "bottom_right", {"lengths": torch.tensor([7, 1, 3, 9, 0])}),
        (3, 9, True, {"lengths": torch.tensor([2, 1, 8, 9, 4]), "softcap": 2}),
        (3, 9, False, {"lengths": torch.tensor([6] * 5)}),
        (5, 9, "bottom_right", {"lengths": torch.tensor([3] * 5)}),
        (3, 9, "bottom_right", {"lengths": torch.tensor([0] * 5)}),
    ],
)
def test_the_whole_and_each_part_equal_a_loop_over_the_queries(queries, keys, causal, options):
    operands = heads_of(queries, keys)
    call = call_of(db.attention, *operands, causal, **options)
    expected = attention_by_queries(*operands, causal, **options)
    torch.testing.assert_close(computed(call), expected)
    assert_parts_match(call, expected)


def test_parts_follow_the_block_table_and_clamp_the_lengths():
    (q, k, v), table = heads_of(2, 12), torch.randperm(15).view(5, 3)
    pages = [x.unflatten(2, (3, 4)).transpose(1, 2).flatten(0, 1) for x in (k, v)]
    pages = [x[table.flatten().argsort()] for x in pages]
    lengths = torch.tensor([99, 1, 7, 1, -3])
    call = call_of(db.attention, q, *pages, "bottom_right", lengths=lengths, block_table=table)
    expected = attention_by_queries(q, k, v, "bottom_right", lengths.clamp(0, 12))
    torch.testing.assert_close(computed(call), expected)
    assert_parts_match(call, expected)


@pytest.mark.parametrize(
    ("keys", "causal", "rows", "seen"),
    [
        (400, "bottom_right", [(0, 128), (86, 214), (172, 300)], [228, 314, 400]),
        (400, True, [(0, 128), (86, 214), (172, 300)], [128, 214, 300]),
        (128, True, [(0, 128), (127, 214), (172, 300)], [128] * 3),
        (150, False, [(0, 128), (86, 214), (172, 300)], [150] * 3),
    ],
)
def test_a_part_is_one_head_with_only_the_keys_that_it_sees(keys, causal, rows, seen):
    call = call_of(db.attention, *heads_of(300, keys), causal)
    entries, heads = [(0, 1), (2, 3), (4, 5)], [(0, 1), (4, 5), (8, 9)]
    assert regions_of(call) == list(zip(entries, heads, rows, strict=True))
    assert [part.operands[1].shape for part in ask("parts", call)] == [(1, 1, n, 4) for n in seen]


@pytest.mark.parametrize(
    ("lengths", "queries", "causal", "has_pages", "keys", "is_masked"),
    [
        ([5, 3], 2, False, False, 5, True),
        ([0, 0], 2, False, False, 1, True),
        ([300, 300], 301, False, False, 300, False),
        ([5, 5], 5, True, False, 5, False),
        ([5, 5], 4, True, False, 5, False),
        ([5, 5], 6, True, False, 5, True),
        ([5, 9], 2, False, True, 12, True),
    ],
)
def test_the_cpu_reads_a_cache_only_up_to_its_longest_sequence(
    lengths, queries, causal, has_pages, keys, is_masked
):
    q, cache = torch.ones(2, 1, queries, 3), torch.ones(2, 1, 4 if has_pages else 310, 3)
    options = {"block_table": torch.zeros(2, 9, dtype=torch.int32)} if has_pages else {}
    call = call_of(db.attention, q, cache, cache, causal, lengths=torch.tensor(lengths), **options)
    with mock.patch.object(sdpa, "attend", wraps=sdpa.attend) as attend:
        computed(call)
    _, k, _, _, given_lengths = attend.call_args.args
    assert (k.shape[2], given_lengths is not None) == (keys, is_masked)


@pytest.mark.parametrize(("batch", "device"), [(0, "cpu"), (2, "meta")])
def test_lengths_with_no_values_are_not_read(batch, device):
    x, lengths = torch.ones(batch, 1, 3, 4, device=device), torch.ones(batch, device=device).int()
    assert computed(call_of(db.attention, x, x, x, lengths=lengths)).shape == x.shape


@pytest.mark.parametrize(("keys", "capacity"), [(7, 128), (128, 128), (130, 160)])
@pytest.mark.parametrize(("kind", "v_axis"), [(BF16, 3), ("fp8", 3), ("mxfp8", 2), ("mxfp8", 3)])
def test_both_sequences_are_padded_with_zeros_and_counted(keys, capacity, kind, v_axis):
    operands = heads_of(6, keys, BF16)
    if kind != BF16:
        pairs = zip(operands, (3, 3, v_axis), strict=True)
        operands = [db.quantize(x, kind, axis, swizzle=kind == "mxfp8") for x, axis in pairs]
    sinks = torch.ones(9)
    *padded, lengths, table, own_sinks = ask(
        "padded", call_of(db.attention, *operands, sinks=sinks)
    )
    assert lengths.tolist() == [[6] * 8, [keys] * 8] and lengths.dtype == torch.int32
    assert table is None and own_sinks is sinks
    for x, y, length in zip(operands, padded, (8, capacity, capacity), strict=True):
        assert torch.equal(exact(y), functional.pad(exact(x), (0, 0, 0, length - x.shape[2])))
    trimmed = ATTENTION.trimmed(exact(padded[0]), Output((5, 9, 6, 4), F64))
    assert trimmed.is_contiguous() and torch.equal(trimmed, exact(operands[0]))


def test_a_padded_operand_is_dense_and_aligned_and_is_copied_only_if_it_was_not():
    def padded(q):
        return ask("padded", call_of(db.attention, q, q, q))[0]

    memory = torch.randn(2000, dtype=BF16)
    for start, is_kept in (0, True), (16, True), (48, True), (1, False), (8, False):
        q = memory[start : start + 1280].view(1, 2, 320, 2)
        assert (padded(q).data_ptr() == q.data_ptr()) == is_kept and torch.equal(padded(q), q)
    foreign = torch.from_numpy(memory.half().numpy()[4:20]).view(1, 1, 4, 4)
    assert padded(foreign).data_ptr() % 16 == 0
    assert padded(memory[:24].view(1, 4, 2, 3).transpose(1, 2)).stride() == (24, 12, 3, 1)
    assert padded(memory[:6].view(1, 1, 2, 3).transpose(1, 2)).stride() == (6, 3, 3, 1)


def test_a_cache_and_what_no_kernel_takes_are_not_padded():
    x = meta(BF16, 1, 1, 5, 8)
    cached = call_of(db.attention, x, x, x, lengths=meta(torch.int32, 1))
    for call in cached, call_of(db.attention, *[x.float()] * 3):
        assert ask("padded", call) is call.operands


def test_the_first_use_check_gets_hard_lengths_and_pages_with_nan_in_between():
    k, v = torch.ones(2, 7, 1, 5, 4)
    operands = torch.ones(2, 1, 1, 4), k, v, None, torch.ones(2, 3), None
    lengths, table, sinks, q = (
        ATTENTION.probe_operand(name, operands, k.device)
        for name in ("lengths", "block_table", "sinks", "a")
    )
    assert (lengths.tolist(), table.tolist()) == ([11, 0], [[6, 4, 2], [5, 3, 1]])
    assert sinks is None and q is None
    ATTENTION.fill_unused_with_nan(operands)
    assert k.isfinite().all()
    ATTENTION.fill_unused_with_nan((None, k, v, lengths, table, None))
    for x in k, v:
        assert x[:, 0, :, 0].isfinite().sum(1).tolist() == [0, 0, 1, 0, 5, 0, 5]


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 6, 8), (2, 3, 7, 8), (2, 3, 7, 9)),
        ((2, 6, 5, 8), (2, 3, 7, 8), (2, 3, 7, 9, 1)),
        ((2, 6, 5, 8), (2, 3, 7, 8), (2, 3, 6, 9)),
        ((2, 6, 5, 8), (2, 3, 7, 8), (2, 3, 8, 9)),
        ((2, 6, 5, 7), (2, 3, 7, 8), (2, 3, 7, 9)),
        ((2, 6, 5, 9), (2, 3, 7, 8), (2, 3, 7, 9)),
        ((1, 6, 5, 8), (2, 3, 7, 8), (2, 3, 7, 9)),
        ((3, 6, 5, 8), (2, 3, 7, 8), (2, 3, 7, 9)),
    ],
)
def test_shapes_that_do_not_agree_are_refused(shapes):
    with refusal("for k and v, but the shapes are {}, {} and {}.".format(*shapes)):
        outputs_of(db.attention, *[blank(*shape) for shape in shapes])


ONE, TABLE = torch.tensor([9]), torch.tensor([[0, 2]])


@pytest.mark.parametrize(
    ("q", "cache", "options", "message"),
    [
        ((1, 4, 8, 8), (1, 3, 8, 8), {}, "The heads of q must be a multiple of those of k and v"),
        ((1, 4, 8, 8), (1, 0, 8, 8), {}, "and not empty"),
        ((1, 4, 8, 0), (1, 2, 8, 0), {}, "and not empty"),
        ((1, 2, 9, 8), (1, 1, 8, 8), {"is_causal": "bottom_right"}, "the first would see none"),
        (
            (1, 2, 1, 8),
            (1, 1, 8, 8),
            {"sinks": torch.ones(3)},
            "2 heads of q, but is torch.float32",
        ),
        ((1, 2, 1, 8), (1, 1, 8, 8), {"sinks": torch.ones(1)}, "one logit for each"),
        ((1, 2, 1, 8), (1, 1, 8, 8), {"sinks": torch.ones(2).int()}, "but is torch.int32[2]."),
        ((1, 2, 1, 4), (1, 1, 8, 4), {"lengths": ONE}, "the 8 keys that the cache has room for"),
        ((1, 2, 1, 4), (1, 1, 8, 4), {"lengths": ONE - 10}, "but are [-1]."),
        (
            (1, 2, 1, 4),
            (2, 1, 8, 4),
            {"lengths": ONE, "block_table": TABLE},
            "page 2, but the cache has 2",
        ),
        ((1, 2, 1, 4), (3, 1, 8, 4), {"lengths": ONE + 8, "block_table": TABLE}, "the 16 keys"),
        ((1, 2, 1, 4), (3, 1, 8, 4), {"lengths": ONE, "block_table": TABLE[:, :0]}, "be empty"),
        ((1, 2, 1, 4), (0, 1, 8, 4), {"lengths": ONE, "block_table": TABLE}, "cannot be empty"),
        ((1, 2, 1, 4), (3, 1, 0, 4), {"lengths": ONE, "block_table": TABLE}, "cannot be empty"),
    ],
)
def test_heads_caches_and_sinks_that_do_not_fit_are_refused(q, cache, options, message):
    with refusal(message):
        db.attention(torch.ones(q), torch.ones(cache), torch.ones(cache), **options)


@pytest.mark.parametrize(("length", "table"), [(0, [5, 5]), (8, [1, 5]), (16, [1, 0])])
def test_only_the_pages_in_use_have_to_exist(length, table):
    q, cache = torch.ones(1, 1, 1, 4), torch.ones(2, 1, 8, 4)
    options = {"lengths": torch.tensor([length]), "block_table": torch.tensor([table])}
    assert torch.equal(db.attention(q, cache, cache, **options), q * min(length, 1))


pytestmark = pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
CAPACITY = 1100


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
    expected = attention_by_queries(q, k, v, causal, lengths)
    assert not y[expected == 0].any()
    return min(sqnr(expected[entry], y[entry]) for entry in (0, 1, 3))


@pytest.mark.parametrize(
    ("scheme", "queries", "causal"),
    [
        (None, 300, "bottom_right"),
        ("fp8", 3, True),
        ("mxfp8", 1, False),
        ("nvfp4", 3, "bottom_right"),
    ],
)
def test_only_the_valid_keys_count_on_the_cpu(scheme, queries, causal):
    assert attended(None, scheme, queries, causal, contextlib.nullcontext()) > 45


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query_scheme", "scheme", "size", "least", "queries", "causal"),
    [
        (None, "fp8", 64, 40, 1, False),
        (None, "int8_row", 40, 38, 3, "bottom_right"),
        (None, "mxfp8", 96, 40, 2, True),
        ("mxfp8", "nvfp4", 128, 40, 1, False),
        ("fp8", "fp8", 64, 24, 3, "bottom_right"),
    ],
)
def test_only_the_valid_keys_count_in_triton(
    triton_device, query_scheme, scheme, size, least, queries, causal
):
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


@pytest.mark.slow
def test_one_kernel_and_one_check_serve_every_length(empty_cache):
    q, cache = torch.randn(1, 2, 1, 64, dtype=BF16), db.quantize(torch.randn(1, 1, 300, 64), "fp8")
    with dry_run.on("h100") as launches:
        db.attention(q, cache, cache, lengths=torch.tensor([5]))
        launches.triton.clear()
        for length in 1, 16, 17, 300:
            db.attention(q, cache, cache, lengths=torch.tensor([length]))
    assert len(launches.triton) == 4 and len({kernel.hash for kernel in launches.triton}) == 1


@pytest.mark.slow
def test_lengths_trace_and_pass_gradients():
    q, k, v = (torch.randn(2, 2, n, 8, dtype=torch.float64, requires_grad=True) for n in (2, 5, 5))
    lengths = torch.tensor([5, 3])

    def attend(q, k, v):
        return db.attention(q, k, v, "bottom_right", lengths=lengths)

    assert torch.autograd.gradcheck(attend, (q, k, v))
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled(q, k, v), attention_by_queries(q, k, v, "bottom_right", lengths)
    )


LENGTHS, PAGE, SINKS = [301, 2, 0], 16, torch.tensor([2.0, -1.0, 4.0, 0.0])
OPTIONS = [{}, {"window": 70}, {"softcap": 1.5}, {"sinks": SINKS}, {"window": 1, "sinks": SINKS}]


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

    expected = attention_by_queries(q, stored(k), stored(v), causal, LENGTHS, **options)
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


@pytest.mark.parametrize(
    ("scheme", "queries", "causal", "options"),
    [
        (None, 1, "bottom_right", OPTIONS[2]),
        ("mxfp4", 130, "bottom_right", OPTIONS[1]),
        ("fp8_row", 5, True, OPTIONS[4]),
    ],
)
def test_pages_and_score_rules_are_right_on_the_cpu(scheme, queries, causal, options):
    assert agreement(scheme, queries, causal, options, contextlib.nullcontext()) > 45


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "queries", "causal", "has_pages", "options"),
    [
        (None, 1, "bottom_right", True, OPTIONS[1]),
        (None, 1, "bottom_right", True, OPTIONS[3]),
        ("mxfp4", 40, "bottom_right", True, OPTIONS[0]),
        ("mxfp4", 40, "bottom_right", True, OPTIONS[4]),
        ("fp8_row", 5, True, False, OPTIONS[1]),
        ("fp8_row", 5, True, False, OPTIONS[2]),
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
@pytest.mark.parametrize(
    ("gpu", "scheme", "queries", "options"),
    [
        ("h100", BF16, 1, {}),
        ("b200", BF16, 1, {}),
        ("a100", BF16, 1, {"block_table": meta(torch.int32, 8, 512)}),
        ("h100", BF16, 1, {"window": 128, "softcap": 30.0, "sinks": meta(BF16, 32)}),
        ("b200", "nvfp4", 1, {"block_table": meta(torch.int32, 8, 512)}),
        ("a100", "fp8_row", 128, {}),
    ],
)
def test_a_cache_is_read_where_it_lies(gpu, scheme, queries, options):
    cache = meta(scheme, *((4096, 8, 16, 128) if "block_table" in options else (8, 8, 8192, 128)))
    q, lengths = meta(BF16, 8, 32, queries, 128), meta(torch.int32, 8)
    graph = db.graph(db.attention, q, cache, cache, "bottom_right", lengths=lengths, **options)
    assert graph.check(gpu).staged_bytes < cache.nbytes / 20


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS[2::2], ids=lambda options: "+".join(options))
def test_with_no_cache_score_rules_trace_and_pass_gradients(options):
    q, k, v = (torch.randn(1, heads, 3, 4).double().requires_grad_() for heads in (4, 2, 2))
    sinks = SINKS.double().requires_grad_() if "sinks" in options else None

    def attend(q, k, v, sinks):
        return db.attention(q, k, v, True, **options | {"sinks": sinks})

    assert torch.autograd.gradcheck(attend, (q, k, v, sinks))
    torch.compiler.reset()  # torch 2.11 would reuse the graph of a dict with fewer keys.
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    expected = attention_by_queries(q, k, v, True, **options | {"sinks": sinks})
    torch.testing.assert_close(compiled(q, k, v, sinks), expected)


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
