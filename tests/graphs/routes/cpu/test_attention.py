"""The CPU's kernel for decoding, against a softmax in float64 over each query's own keys."""

import math

import pytest
import torch
from route_problems import assert_near, misaligned, problem_of, varied

import dtype_bridge as db
from dtype_bridge.dtypes.native import extension
from dtype_bridge.graphs.routes.cpu import attention
from dtype_bridge.graphs.runtime.route import Fusion, Upcast
from dtype_bridge.tensors.kernels.cpu import NUMBERS

pytestmark = pytest.mark.native
in_each_instruction_set = pytest.mark.usefixtures("instruction_set")


def keys_of(cache, sequence, block_table):
    """One sequence's keys or values, as [heads, capacity, size]."""
    pages = [sequence] if block_table is None else block_table[sequence].clamp(min=0).tolist()
    return torch.cat([cache.dequantize(torch.float64)[page] for page in pages], 1)


def expected(q, k, v, is_causal=False, *, lengths, block_table=None, **rule):
    batch, heads, queries, size = q.shape
    group = heads // k.shape[1]
    sinks = rule.get("sinks", torch.full((heads,), -math.inf)).double()
    y = torch.zeros(batch, heads, queries, v.shape[3], dtype=torch.float64)
    for sequence, length in enumerate(lengths.tolist()):
        keys, values = (
            keys_of(x, sequence, block_table).repeat_interleave(group, 0) for x in (k, v)
        )
        for query in range(queries):
            own = query if is_causal is True else length - queries + query
            seen = [key for key in range(length) if not is_causal or key <= own]
            seen = [key for key in seen if key > own - rule.get("window", math.inf)]
            if not seen:
                continue
            scores = torch.einsum("hs,hks->hk", q[sequence, :, query].double(), keys[:, seen])
            scores *= rule.get("scale", size**-0.5)
            if "softcap" in rule:
                scores = rule["softcap"] * (scores / rule["softcap"]).tanh()
            weights = torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
            y[sequence, :, query] = torch.einsum("hk,hks->hs", weights, values[:, seen])
    return y


def check(q, k, v, *mask, tolerance=1e-5, **options):
    y = db.attention(q, k, v, *mask, route="cpu", **options)
    assert y.dtype == q.dtype
    assert_near(y, expected(q, k, v, *mask, **options), tolerance)


def small_queries(*shape):
    """They are small enough that many keys have weight."""
    return torch.randn(shape) / 8


@in_each_instruction_set
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *[(name, {}) for name in ("fp8", "fp8_row", "fp8_group", "uint8")],
        *[(name, {}) for name in ("mxfp8", "mxfp6", "mxfp4", "nvfp4")],
        ("fp8", {"batch_dims": 2}),
        (db.Scheme("uint4", 16, zero_point=True), {}),
    ],
    ids=str,
)
def test_each_scheme_is_read_over_several_tiles_up_to_each_length(scheme, options):
    k, v = (varied(scheme, 3, 2, 200, size, **options) for size in (64, 48))
    check(small_queries(3, 6, 1, 64), k, v, lengths=torch.tensor([200, 0, 131], dtype=torch.int32))


@in_each_instruction_set
@pytest.mark.parametrize("mask", [False, True, "bottom_right"])
def test_pages_are_read_in_the_tables_order_and_its_unused_entries_are_not(mask):
    k, v = varied("nvfp4", 5, 2, 9, 16), varied("int8_row", 5, 2, 9, 32)
    table = torch.tensor([[4, 0, 3], [2, 1, -1], [-1, -1, -1], [3, -1, -1]], dtype=torch.int32)
    lengths = torch.tensor([27, 10, 0, 2])  # The last has fewer keys than queries.
    check(small_queries(4, 4, 3, 16), k, v, mask, lengths=lengths, block_table=table)


@in_each_instruction_set
@pytest.mark.parametrize(
    "rule",
    [
        {"window": 1},
        {"window": 70},
        {"scale": 30.0, "tolerance": 1e-3},  # The exponentials of such scores would overflow.
        {"softcap": 0.5},
        {"softcap": 1e-50},
        {"sinks": torch.tensor([-math.inf, 1.0, 5.0, 200.0])},
        {"window": 9, "softcap": 2.0, "sinks": torch.arange(8.0).bfloat16()[::2]},
    ],
    ids=lambda rule: "+".join(rule),
)
def test_a_window_a_scale_a_softcap_and_sinks_shape_the_weights(rule):
    k, v = varied("fp8_row", 2, 2, 150, 64), varied("fp8_row", 2, 2, 150, 64)
    q = small_queries(2, 4, 4, 64)
    check(q, k, v, "bottom_right", lengths=torch.tensor([150, 66]), **rule)


@pytest.mark.parametrize(
    ("arranged", "tolerance"),
    [(misaligned, 1e-5), (lambda q: q.mT.contiguous().mT, 1e-5), (torch.Tensor.bfloat16, 2**-8)],
)
def test_the_query_may_have_any_layout_and_16_bits(arranged, tolerance):
    k = varied("fp8_row", 1, 1, 20, 16)
    q = arranged(small_queries(1, 2, 2, 16))
    check(q, k, k, lengths=torch.tensor([17]), tolerance=tolerance)


@in_each_instruction_set
def test_weights_keep_float32s_precision_down_to_its_smallest_normal_numbers():
    scores = torch.linspace(-86, 0, 1000)
    q = torch.zeros(1000, 1, 1, 16)
    q[:, 0, 0, 0] = scores
    # The first key gets the score and has the value 1. The second has zeros for both.
    codes = torch.zeros(1000, 1, 2, 16)
    codes[:, 0, 0, 0] = 1
    k = db.quantize(codes, "int8", scale=1.0)
    y = db.attention(q, k, k, scale=1.0, lengths=torch.full((1000,), 2), route="cpu")
    relative_error = y[:, 0, 0, 0] / scores.double().sigmoid() - 1
    assert relative_error.abs().max() < 3 * 2**-23


def test_threads_share_the_heads_of_a_long_cache():
    k = varied("mxfp8", 2, 3, 600, 128)
    check(small_queries(2, 3, 1, 128), k, k, lengths=torch.tensor([600, 333]))


@in_each_instruction_set
@pytest.mark.parametrize("spoiled", ["k", "v"])
def test_nan_reaches_the_queries_that_see_it_and_no_others(spoiled):
    cache = {name: varied("fp8_row", 1, 1, 12, 16) for name in "kv"}
    cache[spoiled].scale[0, 0, [2, 8, 10, 11]] = math.nan
    q, lengths = small_queries(1, 1, 6, 16), torch.tensor([10])
    y = db.attention(q, *cache.values(), "bottom_right", lengths=lengths, window=3, route="cpu")
    # The queries' own keys are 4 to 9, and each also sees the two before.
    assert y.isnan().any(3).flatten().tolist() == [True, False, False, False, True, True]


def candidates_for(k, v=None, queries=1, **options):
    q = torch.ones(2, 4, queries, k.shape[3])
    options = {"lengths": torch.tensor([1, 1])} | options
    problem = problem_of(db.attention, q, k, k if v is None else v, **options)
    return list(attention.candidates(problem))


def test_it_takes_up_to_16_rows_and_heads_of_up_to_512_values():
    (candidate,) = candidates_for(varied("fp8_row", 2, 2, 3, 512), queries=8)
    assert candidate.is_proven
    assert (candidate.upcast, candidate.fusion) == (Upcast.IN_REGISTERS, Fusion.WHOLE)
    assert candidates_for(varied(db.Scheme("int8", 8), 2, 2, 3, 16))
    assert not candidates_for(varied("fp8_row", 2, 2, 3, 16), queries=9)
    assert not candidates_for(varied("fp8_row", 2, 2, 3, 528))


@pytest.mark.parametrize(
    "make_unreadable",
    [
        lambda: varied(torch.float32, 2, 2, 256, 32),
        lambda: varied("fp8_row", 2, 2, 300, 32)[:, :, :256],
        lambda: varied("mxfp8", 2, 2, 256, 32, swizzle=True),
        lambda: varied("mxfp8", 2, 2, 256, 32, axis=2),
        lambda: varied("fp8_block", 2, 2, 256, 32),
        lambda: varied("fp8", 2, 2, 256, 32, batch_dims=1),
        lambda: varied("nvfp4", 2, 2, 256, 32, batch_dims=2),
        lambda: varied(db.Scheme("int8", 4), 2, 2, 256, 32),
        lambda: varied("fp8_row", 2, 2, 256, 40),
    ],
)
def test_a_cache_that_it_cannot_read_in_place_is_left_to_torch(make_unreadable):
    readable, unreadable = varied("fp8_row", 2, 2, 256, 32), make_unreadable()
    assert not candidates_for(unreadable) and not candidates_for(readable, unreadable)


@pytest.mark.parametrize(("slots", "count"), [(7, 0), (8, 1)])
def test_pages_of_fewer_than_8_slots_are_left_to_torch(slots, count):
    k, table = varied("fp8_row", 5, 2, slots, 16), torch.tensor([[0], [1]])
    assert len(candidates_for(k, block_table=table)) == count


def test_calls_without_lengths_or_without_queries_are_left_to_torch():
    k = varied("fp8_row", 2, 2, 3, 16)
    assert not candidates_for(k, lengths=None) and not candidates_for(k, queries=0)


def through_the_bindings(**changes):
    """One query on five int8 keys and values of 3, in two pages of four slots."""
    layout = {
        "formats": (NUMBERS["int8"], NUMBERS["float32"]), "shape": (2, 4, 16), "block": (1, 16),
        "zero_point": False, "global_scale": False, "one_scale": False,
    }  # fmt: skip
    sizes = {
        "batch": 1, "key_heads": 1, "group": 1, "queries": 1, "pages_per_sequence": 2,
        "causal": "", "window": 0, "scale": 1.0, "softcap": 0.0,
    }  # fmt: skip
    cache = [torch.full((128,), 3, dtype=torch.int8), torch.ones(8)]
    call = {
        "q": torch.ones(16), "k": cache, "v": cache, "lengths": torch.tensor([5]),
        "block_table": torch.tensor([1, 0]), "sinks": torch.zeros(1), "out": torch.zeros(16),
        "threads": 1, "instruction_set": "portable",
    }  # fmt: skip
    values = extension.CacheLayout(**layout)
    for name, value in changes.items():
        next(each for each in (layout, sizes, call) if name in each)[name] = value
    extension.CacheAttention(extension.CacheLayout(**layout), values, **sizes).run(**call)
    return call["out"].tolist()


@pytest.mark.bindings
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": (2, 4, 24)}, "head size"),
        ({"shape": (2, 4, 8192)}, "head size"),
        ({"shape": (2, 8, 16)}, "differ in their pages"),
        ({"shape": (4, 4, 16)}, "differ in their pages"),
        ({"block": (2, 16)}, "one slot or a whole page"),
        ({"one_scale": True}, "one block"),
        ({"zero_point": True}, "too few or too many"),
        ({"group": 0}, "a size is zero"),
        ({"key_heads": 3}, "lacks some heads"),
        ({"causal": "middle"}, "unknown corner"),
        ({"window": -1}, "window"),
        ({"window": 2**62}, "window"),
        ({"k": [torch.ones(127, dtype=torch.int8), torch.ones(8)]}, "data has 127 bytes"),
        ({"v": [torch.ones(128, dtype=torch.int8), torch.ones(7)]}, "scale has 28 bytes"),
        *[({"lengths": torch.tensor([n])}, "a length is outside") for n in (-1, 9)],
        *[({"block_table": torch.tensor([0, n])}, "a page is outside") for n in (-1, 2)],
        *[({name: torch.ones(3)}, f"{name} has 12 bytes") for name in ("q", "sinks", "out")],
        *[({name: torch.ones(3)}, f"{name} has 12 bytes") for name in ("lengths", "block_table")],
    ],
)
def test_the_bindings_check_what_they_are_given(changes, message):
    assert through_the_bindings() == [3.0] * 16
    with pytest.raises(ValueError, match=message):
        through_the_bindings(**changes)
