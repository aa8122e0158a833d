"""The attention kernel, interpreted on small tiles, against a loop over the queries in float64."""

import itertools
import math

import pytest
import torch
import triton_interpreter
import triton_probes
from cases import exact, meta
from torch.nn import functional
from triton_route import assert_close, compiled_for, interpret, uneven

import dtype_bridge as db
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.graphs.routes.triton import attention
from dtype_bridge.graphs.routes.triton.attention_kernel import AttentionConfig, attend

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
pytestmark = pytest.mark.slow
SCALE, KEY_HEADS, GROUP = 0.3, 2, 3
LENGTHS = torch.tensor([37, 2, 0])


def expected_of(q, k, v, lengths=None, causal="", window=None, softcap=None, sinks=None):
    q, k, v = map(exact, (q, k, v))
    batch, heads, queries, _ = q.shape
    y = torch.zeros(batch, heads, queries, v.shape[3], dtype=torch.float64)
    for entry, head, query in itertools.product(range(batch), range(heads), range(queries)):
        length = k.shape[2] if lengths is None else int(lengths[entry])
        last = {"": length - 1, "TOP_LEFT": query, "BOTTOM_RIGHT": length - queries + query}[causal]
        seen = [key for key in range(length) if last - (window or math.inf) < key <= last]
        key_head = head * k.shape[1] // heads
        scores = k[entry, key_head, seen] @ q[entry, head, query] * SCALE
        weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
        total = weights.sum() + (0 if sinks is None else sinks[head].double().exp())
        if seen:
            y[entry, head, query] = weights @ v[entry, key_head, seen] / total
    return y


def attended(
    q, k, v, lengths=None, causal="", window=None, softcap=None, sinks=None, *,
    table=None, splits=1, tile_rows=16, gpu="a100", scale=SCALE,
):  # fmt: skip
    """With q in float32 the kernel computes in that, so that small mistakes show."""
    batch, heads, queries, _ = q.shape
    pages, key_heads, slots, _ = k.shape
    in_fp8 = isinstance(q, db.QuantizedTensor)
    config = AttentionConfig(
        k=attention._cache_config(k, find_gpu(gpu)),
        v=attention._cache_config(v, find_gpu(gpu)),
        key_heads=key_heads,
        group=heads // key_heads,
        page_size=0 if table is None else slots,
        causal=causal,
        in_fp8=in_fp8,
        tile_rows=tile_rows,
        tile_keys=8,
        splits=splits,
    )
    rows, pairs = config.group * queries, batch * key_heads
    y = torch.full((batch, heads, queries, v.shape[3]), torch.nan)
    workspace = torch.full((pairs * (2 + splits * rows * (config.v.span + 2)),), torch.nan)
    capacity = slots * (1 if table is None else table.shape[1])
    interpret(
        attend,
        (pairs, splits, math.ceil(rows / tile_rows)),
        *((q.data, q.scale) if in_fp8 else (q, None)),
        *attention._parts_of(k),
        *attention._parts_of(v),
        *(lengths, table, sinks, y, workspace if splits > 1 else None),
        *(scale, softcap, window, queries, capacity, pages),
        *attention._strides_of(k),
        *attention._strides_of(v),
        config,
    )
    return y


def operands(queries=5, batch=3, keys=43, k_size=20, v_size=36):
    q = torch.randn(batch, KEY_HEADS * GROUP, queries, k_size)
    k = torch.randn(batch, keys, KEY_HEADS, k_size).transpose(1, 2)
    return q, k.to(BF16), uneven(batch, KEY_HEADS, keys, v_size).to(BF16)


@pytest.mark.parametrize(
    ("options", "splits", "tile_rows"),
    [
        ({}, 1, 16),
        ({}, 3, 16),
        ({"causal": "TOP_LEFT"}, 1, 4),
        ({"causal": "TOP_LEFT", "window": 2}, 2, 16),
        ({"causal": "BOTTOM_RIGHT"}, 2, 16),
        ({"causal": "BOTTOM_RIGHT", "window": 11}, 1, 8),
        ({"causal": "BOTTOM_RIGHT", "window": 13}, 3, 16),
        ({"causal": "BOTTOM_RIGHT", "window": 2**31 - 1}, 1, 16),
        ({"softcap": 1.5}, 1, 16),
        ({"softcap": 1e5}, 1, 16),
        ({"causal": "BOTTOM_RIGHT", "sinks": torch.linspace(-2, 3, 6)}, 1, 4),
        ({"sinks": torch.linspace(-2, 3, 6).to(BF16)}, 4, 16),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_each_query_sees_its_own_keys_and_nothing_past_the_length(options, splits, tile_rows):
    q, k, v = operands()
    for entry, length in enumerate(LENGTHS):
        k[entry, :, length:] = v[entry, :, length:] = torch.nan
    y = attended(q, k, v, LENGTHS, **options, splits=splits, tile_rows=tile_rows)
    assert_close(y, expected_of(q, k, v, LENGTHS, **options))


def test_a_window_that_lies_wholly_past_the_last_key_gives_zeros():
    q, k, v = operands(queries=21, batch=1, keys=11)
    y = attended(q, k, v, causal="TOP_LEFT", window=3, tile_rows=4)
    assert_close(y, expected_of(q, k, v, causal="TOP_LEFT", window=3))


def test_keys_before_the_windows_first_tile_are_not_read():
    q, k, v = operands(queries=2, batch=1)
    expected = expected_of(q, k, v, causal="BOTTOM_RIGHT", window=10)
    v[:, :, :32] = torch.nan
    assert_close(attended(q, k, v, causal="BOTTOM_RIGHT", window=10), expected)


def test_lengths_outside_the_cache_are_brought_within_it():
    q, k, v = operands(queries=1, keys=11)
    y = attended(q, k, v, torch.tensor([2**40, -(2**32) + 5, 1]))
    assert_close(y, expected_of(q, k, v, [11, 0, 1]))


@pytest.mark.parametrize("splits", [1, 3])
def test_scores_far_from_zero_neither_overflow_nor_vanish(splits):
    q, k, v = operands(queries=1, batch=2)
    q[0, ..., 0], q[1, ..., 0], k[..., 0] = 16, -16, 32  # Every score moves by 154.
    assert_close(attended(q, k, v, splits=splits), expected_of(q, k, v), error=1e-4)


def test_each_head_of_a_split_sum_has_a_counter_of_its_own():
    """Programs may run in any order. Here each head's first split runs before any second one."""
    q, k, v = operands(keys=20)
    with triton_interpreter.last_axis_outermost():
        y = attended(q, k, v, splits=3)
    assert_close(y, expected_of(q, k, v))


@pytest.mark.parametrize(
    ("k_scheme", "v_scheme", "k_axis", "gpu"),
    [
        ("nvfp4", "mxfp8", -1, "a100"),
        ("fp8_row", "nvfp4", -1, "h100"),
        ("int8", db.Scheme("int4", (3, 8)), -1, "a100"),
        (db.Scheme("e5m2", 5), "fp8", 2, "h100"),
    ],
    ids=str,
)
def test_a_quantized_cache_is_decoded_with_the_scales_of_each_key(k_scheme, v_scheme, k_axis, gpu):
    q, k, v = operands(queries=2, keys=19, k_size=48, v_size=70)
    k, v = db.quantize(k.contiguous(), k_scheme, axis=k_axis), db.quantize(v, v_scheme)
    assert_close(attended(q, k, v, gpu=gpu), expected_of(q, k, v))


def test_a_nan_key_does_not_reach_its_neighbours_through_the_padding_of_a_head():
    q, k, v = operands(queries=1, batch=1, keys=5, k_size=96)
    k = db.quantize(k.contiguous(), "mxfp8")
    expected = expected_of(q, k, v, [4])
    k.data[:, :, 4], k.scale[:, :, 4] = torch.nan, torch.nan
    assert_close(attended(q, k, v, torch.tensor([4])), expected)


@pytest.mark.parametrize("scheme", [None, "nvfp4"])
def test_a_block_table_finds_each_keys_page(scheme):
    q, k, v = operands(queries=2, batch=7, keys=5)
    if scheme:
        k, v = db.quantize(k.contiguous(), scheme), db.quantize(v, scheme)
    table = torch.tensor([[6, 0, 3, 1], [2, 5, 99, -4], [4, 6, 2, 77]], dtype=torch.int32)
    lengths, q = torch.tensor([18, 10, 11]), q[:3].clone()
    in_order = (exact(x)[table.clamp(0, 6)].transpose(1, 2).flatten(2, 3) for x in (k, v))
    assert_close(attended(q, k, v, lengths, table=table), expected_of(q, *in_order, lengths))


def test_a_page_outside_the_cache_counts_as_zeros():
    q, k, v = operands(queries=1, batch=2, keys=5)
    y = attended(q[:1].clone(), k, v, torch.tensor([20]), table=torch.tensor([[-1, 1, 2, 2**40]]))
    with_zeros = (functional.pad(x[1:], (0, 0, 5, 10)) for x in (k, v))
    assert_close(y, expected_of(q[:1], *with_zeros))


def test_in_bfloat16_only_the_weights_are_rounded():
    q, k, v = operands(queries=1, batch=1)
    assert_close(attended(q.to(BF16), k, v), expected_of(q.to(BF16), k, v), error=2**-7)


def test_in_fp8_each_operands_scale_applies():
    q, k, v = (db.quantize(x.contiguous(), "fp8") for x in operands(queries=2, batch=1))
    assert_close(attended(q, k, v, splits=2), expected_of(q, k, v), error=2**-4)


def test_in_fp8_a_weight_of_2_to_the_minus_17_still_counts():
    def fp8(*rows):
        return db.quantize(torch.tensor(rows).view(1, 1, -1, 1), "fp8", scale=1.0)

    y = attended(fp8(1.0), fp8(0.0, -1.0), fp8(0.0, 256.0), scale=17 * math.log(2))
    assert y.item() == pytest.approx(256 / (2**17 + 1), rel=1e-6)


def test_tanh_keeps_its_digits_near_zero_and_far_from_it():
    x = torch.tensor([1e-6, 1e-3, 0.02, 0.029, 0.031, 0.3, 0.9, 200.0])
    x, y = torch.cat([x, -x]), torch.zeros(16)
    interpret(triton_probes.tanh, (1,), x, y, 16)
    torch.testing.assert_close(y.double(), x.double().tanh(), rtol=1e-5, atol=0)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("q_kind", "kind", "instruction"), [(BF16, "nvfp4", "bf16.bf16"), ("fp8", "fp8", "e4m3.e4m3")]
)
def test_it_compiles_to_tensor_cores_with_every_option(q_kind, kind, instruction):
    q, cache = meta(q_kind, 3, 8, 1, 64), meta(kind, 500, 2, 16, 64)
    pages = {"lengths": meta(torch.int32, 3), "block_table": meta(torch.int32, 3, 128)}
    options = {"window": 2000, "softcap": 30.0, "sinks": meta(BF16, 8)}
    graph = db.graph(db.attention, q, cache, cache, "bottom_right", **pages, **options)
    assert instruction in compiled_for("l40s", graph).asm["ptx"]
