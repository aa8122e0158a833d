"""Which attention the Triton route takes, with which constants, and what it launches."""

import pytest
import torch
from cases import meta
from triton_route import CPU, call_of, compiled_ahead, recorded, target

import dtype_bridge as db
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.graphs.routes.triton import attention
from dtype_bridge.graphs.runtime.route import Fusion, Upcast

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3 = torch.float8_e4m3fn
A100, H100 = find_gpu("a100"), find_gpu("h100")


def candidates_of(call, gpu="a100", device=CPU):
    return list(attention.candidates(call.problem, target(gpu, device)))


def decoding(
    kind=BF16, q_kind=BF16, batch=3, heads=6, key_heads=2, queries=1, keys=80, size=40, **options
):
    cache = meta(kind, batch, key_heads, keys, size)
    options = {"lengths": meta(torch.int32, batch)} | options
    return call_of(db.attention, meta(q_kind, batch, heads, queries, size), cache, cache, **options)


def cache(kind, size=40, **options):
    return meta(kind, 3, 4, 80, size, **options)


@pytest.mark.parametrize(
    ("x", "span", "block", "keys_per_scale", "element_bits", "scale_bits"),
    [
        (cache(BF16, 7), 32, 32, 1, None, None),
        (cache(F16, 33), 64, 64, 1, None, None),
        (cache(BF16, 256), 256, 256, 1, None, None),
        (cache(E4M3), 64, 64, 1, 8, None),
        (cache("fp8_row", 41), 64, 64, 1, 8, None),
        (cache("fp8", batch_dims=2), 64, 64, 1, 8, None),
        (cache("fp8_group"), 64, 64, 1, 8, None),
        (cache("nvfp4", 42), 64, 16, 1, 4, 8),
        (cache("mxfp8", axis=2), 64, 1, 32, 8, 8),
        (cache(db.Scheme("int8", (5, 8))), 64, 8, 5, 8, None),
        (cache("int8_row", axis=(0, 1, 2)), 64, 1, 1, 8, None),
    ],
)
def test_a_cache_is_read_in_a_power_of_two_that_its_blocks_divide(
    x, span, block, keys_per_scale, element_bits, scale_bits
):
    found = attention._cache_config(x, A100)
    assert found[3:] == (x.shape[3], span, block, keys_per_scale)
    assert (found.element and found.element.bits) == element_bits
    assert (found.scale and found.scale.bits) == scale_bits


@pytest.mark.parametrize(
    "x",
    [
        cache(F32),
        cache(BF16, 257),
        cache("mxfp6"),
        cache("int3"),
        cache("uint8"),
        cache("nvfp4", 41),
        cache("mxfp4", axis=2),
        cache("nvfp4", batch_dims=1),
        cache(db.Scheme("int8", 24)),
        cache(db.Scheme("int8", 2), axis=0),
        cache(db.Scheme("int8", 2), axis=1),
    ],
)
def test_a_cache_in_another_layout_is_not_taken_as_k_or_as_v(x):
    q, plain = meta(BF16, 3, 4, 1, x.shape[3]), cache("fp8", x.shape[3])
    assert attention._cache_config(x, A100) is None
    if x.dtype != F32:
        assert candidates_of(call_of(db.attention, q, x, plain)) == []
        assert candidates_of(call_of(db.attention, q, plain, x)) == []


@pytest.mark.parametrize(
    ("kind", "gpu", "expected"),
    [("fp8", H100, True), ("fp8", A100, False), ("e5m2", H100, False), (BF16, H100, False)],
)
def test_only_e4m3_is_converted_by_the_gpu(kind, gpu, expected):
    assert attention._cache_config(cache(kind), gpu).is_converted == expected


@pytest.mark.parametrize(
    ("processors", "options", "expected"),
    [
        # 3 sequences x 2 key heads are 6 programs, and a processor wants two.
        (3, {}, 1),
        (4, {}, 2),
        (12, {}, 4),
        (13, {}, 8),
        (999, {}, 32),
        # A split is worth 512 keys.
        (999, {"keys": 80}, 1),
        (999, {"keys": 1023}, 1),
        (999, {"keys": 1024}, 2),
        (999, {"keys": 1536}, 4),
        (999, {"window": 1024, "is_causal": True}, 2),
        (999, {"keys": 1024, "window": 9000, "is_causal": True}, 2),
        (999, {"keys": 16, "block_table": meta(torch.int32, 3, 96)}, 4),
        # Only one tile of 64 rows is split.
        (999, {"heads": 8, "queries": 16}, 32),
        (999, {"heads": 10, "queries": 13}, 1),
    ],
)
def test_keys_are_split_to_fill_the_gpu(processors, options, expected):
    call = decoding(**{"keys": 2**16} | options)
    (candidate,) = candidates_of(call, A100._replace(processors=processors))
    assert [kernel.name for kernel in candidate.kernels()] == [f"{expected} splits"]


def config_of(call, gpu="a100"):
    return attention._attention_config(call.problem, find_gpu(gpu))


@pytest.mark.parametrize(("queries", "tile_rows"), [(1, 16), (5, 16), (6, 32), (11, 64), (99, 64)])
def test_a_tile_has_the_queries_of_all_the_heads_of_a_group(queries, tile_rows):
    found = config_of(decoding(queries=queries))
    assert (found.key_heads, found.group, found.tile_rows) == (2, 3, tile_rows)
    assert (found.page_size, found.causal) == (0, "")


@pytest.mark.parametrize(
    ("k_size", "v_size", "keys"), [(40, 128, 64), (129, 40, 32), (40, 256, 32)]
)
def test_large_heads_take_fewer_keys_at_a_time(k_size, v_size, keys):
    call = call_of(
        db.attention, cache(BF16, k_size), cache(BF16, k_size), cache(BF16, v_size), softcap=9
    )
    assert config_of(call).tile_keys == keys


@pytest.mark.parametrize(
    ("gpu", "q_kind", "kind", "upcast", "tile_rows", "reason"),
    [
        ("h100", F16, F16, Upcast.NONE, 16, "multiplies in float16"),
        ("h100", "fp8", "fp8", Upcast.NONE, 64, "multiplies in FP8"),
        ("l40s", E4M3, E4M3, Upcast.NONE, 16, "multiplies in FP8"),
        ("a100", "fp8", "fp8", Upcast.IN_REGISTERS, 16, "upcast to bfloat16"),
        ("h100", "e5m2", "e5m2", Upcast.IN_REGISTERS, 16, "upcast to bfloat16"),
        ("h100", "fp8", "fp8_row", Upcast.IN_REGISTERS, 16, "upcast to bfloat16"),
        ("h100", F16, "fp8", Upcast.IN_REGISTERS, 16, "upcast to float16"),
    ],
    ids=str,
)
def test_it_is_native_in_16_bits_and_in_e4m3_with_one_scale(
    gpu, q_kind, kind, upcast, tile_rows, reason
):
    call = decoding(kind, q_kind)
    (candidate,) = candidates_of(call, gpu)
    assert candidate[:3] == ("decoding", upcast, Fusion.WHOLE) and reason in candidate.reason
    assert config_of(call, gpu).tile_rows == tile_rows


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({"lengths": None, "heads": 8, "queries": 16}, True),
        ({"lengths": None, "heads": 10, "queries": 13}, False),
        ({"heads": 2, "queries": 64 * 65535}, True),  # CUDA's limit on a grid's third axis.
        ({"heads": 2, "queries": 64 * 65535 + 1}, False),
        ({"q_kind": F32}, False),
        ({"out_dtype": F32}, True),
        ({"out_dtype": torch.float64}, False),
        ({"keys": 2**31}, False),
    ],
    ids=str,
)
def test_prompts_without_a_cache_wide_types_and_huge_sizes_are_left_to_others(options, is_taken):
    assert bool(candidates_of(decoding("fp8_row", **options))) == is_taken


def launched(*arguments, gpu="a100", **options):
    call = call_of(db.attention, *arguments, **options)
    return recorded(*candidates_of(call, gpu), call)


def strides_of(given, name):
    return [given[f"{name}_{axis}_stride"] for axis in ("page", "head", "key")]


def test_a_paged_launch_has_the_caches_own_memory_and_strides():
    q = torch.randn(3, 25, 6, 36).to(BF16).transpose(1, 2)
    k = torch.randn(7, 11, 2, 36).to(BF16).transpose(1, 2)
    v = db.quantize(torch.randn(7, 2, 11, 48), "nvfp4")
    table, lengths = torch.zeros(5, 3, dtype=torch.int32).T, torch.tensor([9, 0, 30])
    options = {"window": 13, "softcap": 7.0, "sinks": torch.ones(6), "out_dtype": F32}
    launch, given, (y,) = launched(
        q, k, v, "bottom_right", lengths=lengths, block_table=table, **options
    )
    assert (launch.grid, launch.options) == ((6, 1, 2), {"num_warps": 4, "num_stages": 2})
    assert given["out"] is y and (y.shape, y.dtype) == ((3, 6, 25, 48), F32)
    assert given["q"].is_contiguous() and torch.equal(given["q"], q)
    assert given["k"] is k and given["lengths"] is lengths and given["block_table"].is_contiguous()
    assert given["v"].data_ptr() == v.data.data_ptr() and given["v_scale"] is v.global_scale
    assert [given[name] for name in ("q_scale", "k_scales", "k_scale", "workspace")] == [None] * 4
    numbers = "score_scale", "softcap", "window", "queries", "capacity", "page_count"
    assert [given[name] for name in numbers] == pytest.approx([1 / 6, 7, 13, 25, 55, 7])
    assert strides_of(given, "k") + strides_of(given, "k_scales") == [792, 36, 72, 0, 0, 0]
    assert strides_of(given, "v") + strides_of(given, "v_scales") == [528, 264, 24, 66, 33, 3]
    assert (given["config"].page_size, given["config"].causal) == (11, "BOTTOM_RIGHT")


@pytest.mark.parametrize(("keys", "splits"), [(1024, 2), (1536, 4)])
def test_the_workspace_has_a_counter_for_each_head_and_each_splits_rows(keys, splits):
    q, k = torch.ones(3, 6, 5, 8, dtype=BF16), torch.ones(3, 2, keys, 8, dtype=BF16)
    launch, given, _ = launched(q, k, k, scale=0.75, softcap=9)
    assert (launch.grid, given["score_scale"]) == ((6, splits, 1), 0.75)
    assert given["workspace"].shape == (6 * 2 + 6 * splits * 15 * (32 + 1 + 1),)


def test_q_stays_in_fp8_only_where_the_gpu_multiplies_it():
    q, k, v = (db.quantize(torch.randn(1, 2, rows, 8), "fp8") for rows in (3, 5, 5))
    _, given, _ = launched(q, k, v, gpu="h100")
    assert torch.equal(given["q"], q.data.view(torch.uint8)) and given["k_scales"] is None
    assert [given[f"{name}_scale"] for name in "qkv"] == [q.scale, k.scale, v.scale]
    assert launched(q.data, k.data, v.data, gpu="h100")[1]["q_scale"] is None
    _, given, _ = launched(q, k, v)
    assert torch.equal(given["q"], q.dequantize(BF16)) and given["q_scale"] is None


def test_a_scale_for_each_head_is_broadcast_over_its_keys():
    k = db.quantize(torch.randn(3, 2, 5, 8), "int8", batch_dims=2)
    _, given, _ = launched(torch.ones(3, 2, 1, 8, dtype=BF16), k, k)
    assert given["k_scales"].shape == (3, 2, 1, 1) and given["k_scale"] is None
    assert strides_of(given, "k_scales") == [2, 1, 0]


@pytest.mark.parametrize(
    ("shape", "strides", "is_copied"),
    [((2, 3, 5, 7), (200, 50, 8, 1), False), ((2, 3, 5, 7), (105, 35, 1, 5), True),
     ((2, 3, 5, 1), (60, 20, 4, 2), False), ((2, 3, 1, 2), (12, 4, 4, 2), True),
     ((2, 3, 5, 7), (15, 5, 1, 0), True)],
)  # fmt: skip
def test_a_cache_is_copied_only_if_a_keys_values_are_not_adjacent(shape, strides, is_copied):
    x = torch.randn(400).as_strided(shape, strides)
    found = attention._with_dense_rows(x)
    assert torch.equal(found, x) and (found is not x) == is_copied


def test_kernels_are_told_apart_by_their_types_and_not_by_their_batch():
    def key(**options):
        (candidate,) = candidates_of(decoding("fp8_row", **options))
        return next(candidate.kernels()).key

    assert key() == key(batch=9, keys=70)
    assert len({key(), key(out_dtype=F32), key(q_kind=F16, out_dtype=BF16), key(size=48)}) == 4


def test_only_a_described_gpu_is_compiled_for_ahead_of_a_launch():
    assert compiled_ahead(*candidates_of(decoding(), "l40s", device=None)) == [890]
    assert compiled_ahead(*candidates_of(decoding(), "l40s")) == []
