"""Attention in the reference, against torch's own and autograd in float64."""

import functools
import math

import cudnn
import pytest
import torch
from torch.nn import functional
from user_graphs import (
    F64,
    close,
    computed,
    doubles,
    gradients,
    lengths,
    randn,
    reference_of,
    results_of,
)

import dtype_bridge as db
from dtype_bridge.graphs.custom.reference import attention

sdpa = functools.partial(functional.scaled_dot_product_attention, scale=1)


ROW, COLUMN = torch.arange(5)[:, None], torch.arange(8)


BOTTOM_RIGHT = cudnn.diagonal_alignment.BOTTOM_RIGHT


SLOPES = torch.tensor(
    [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3], dtype=F64
)  # As in the ALiBi paper's code.


MASKS = [
    ({}, COLUMN >= 0),
    ({"use_causal_mask": True}, COLUMN <= ROW),
    ({"use_causal_mask_bottom_right": True}, COLUMN <= ROW + 3),
    ({"use_causal_mask": True, "sliding_window_length": 2}, (COLUMN == ROW) | (COLUMN == ROW - 1)),
    ({"diagonal_alignment": BOTTOM_RIGHT, "diagonal_band_left_bound": 1,
      "diagonal_band_right_bound": 1}, (COLUMN == ROW + 3) | (COLUMN == ROW + 4)),
    ({"use_causal_mask": True, "use_alibi_mask": True}, COLUMN <= ROW),
]  # fmt: skip


@pytest.mark.parametrize(("options", "is_seen"), MASKS)
def test_attention_forward_and_backward(options, is_seen):
    (q, grad), (k, v), bias = randn(2, 2, 6, 5, 8), randn(2, 2, 2, 8, 8), randn(1, 6, 5, 8)
    sinks = randn(1, 6, 1, 1)
    options = options | {"attn_scale": 0.25}

    def attend(q, k, v, bias, sinks):
        """A sink is one more key, whose value is zero."""
        if "use_alibi_mask" in options:
            bias = bias + SLOPES[:, None, None] * (COLUMN - ROW)
        mask = torch.cat([bias.masked_fill(~is_seen, -math.inf), sinks.expand(1, 6, 5, 1)], 3)
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=0.25, enable_gqa=True)

    def backward(graph, **ports):
        results = {
            name: graph.tensor_like(x, name)
            for name, x in (("dBias", ports["bias"]), ("dSink_token", ports["sink_token"]))
        }
        results = {name: port.set_is_virtual(True) for name, port in results.items()}
        return [*graph.sdpa_backward(**ports, **results, **options), *results.values()]

    given = {"q": q, "k": k, "v": v, "bias": bias, "sink_token": sinks}
    y, stats = computed(
        lambda graph, **ports: graph.sdpa(**ports, generate_stats=True, **options),
        [q.shape],
        **given,
    )
    close(y, attend(*given.values()))
    found = computed(backward, [q.shape, k.shape, v.shape], **given, o=y, dO=grad, stats=stats)
    close(found, list(gradients(attend, grad, *given.values())))


def test_paged_attention_reads_only_its_own_valid_keys():
    q, (k, v) = randn(2, 2, 2, 8), randn(2, 6, 1, 4, 8)
    table = torch.tensor([[4, 1, 99], [2, -1, -1]], dtype=torch.int32).view(2, 1, 3, 1)
    k[1, :, 3:] = v[1, :, 3:] = v[2, :, 2:] = math.nan
    given = {
        "q": q,
        "k": k,
        "v": v,
        "paged_attention_k_table": table,
        "paged_attention_v_table": table,
    }

    def attend(of_keys):
        def build(graph, **ports):
            return graph.sdpa(**ports, generate_stats=False, use_padding_mask=True)

        return computed(build, [q.shape], **given, seq_len_q=lengths(2, 1), seq_len_kv=of_keys)[0]

    y = attend(lengths(7, 2))
    attention = functools.partial(functional.scaled_dot_product_attention, scale=1)
    close(y[0], attention(q[0], *[torch.cat([x[4], x[1, :, :3]], 1) for x in (k, v)]))
    close(y[1, :, :1], attention(q[1, :, :1], k[2, :, :2], v[2, :, :2]))
    assert y[1, :, 1].isnan().all()
    with pytest.raises(db.ArgumentError, match="page of sequence 1"):
        attend(lengths(7, 5))


def test_ragged_attention_takes_and_gives_packed_tokens():
    graph, (heads, size) = db.pygraph("h100"), (2, 16)
    given = dict(zip("qkv", torch.randn(3, 11, heads, size).half(), strict=True))
    given |= {
        "offsets": lengths(0, 7, 11) * heads * size,
        "of_q": lengths(7, 4),
        "of_k": lengths(7, 4),
    }
    offsets, of_q, of_k = (
        db.cudnn_tensor(graph, given[name], name) for name in ("offsets", "of_q", "of_k")
    )
    dims, strides = [2, heads, 8, size], [8 * heads * size, size, heads * size, 1]
    ports = [
        graph.tensor(dims, strides, cudnn.data_type.HALF, name=name, ragged_offset=offsets)
        for name in "qkv"
    ]
    y, _ = graph.sdpa(
        *ports,
        generate_stats=False,
        attn_scale=0.25,
        use_padding_mask=True,
        seq_len_q=of_q,
        seq_len_kv=of_k,
    )
    db.cudnn_output(
        graph, y.set_dim(dims).set_stride(strides).set_ragged_offset(offsets), "y", "fp16"
    )
    run = reference_of(graph)
    sequences = zip(
        *[given[name].double().transpose(0, 1).split([7, 4], 1) for name in "qkv"], strict=True
    )
    expected = torch.cat([functional.scaled_dot_product_attention(*each) for each in sequences], 1)
    torch.testing.assert_close(run(**given)["y"], expected.transpose(0, 1).half())
    with pytest.raises(db.ArgumentError, match="reaches over"):
        run(**given | {"offsets": lengths(0, 7, 15) * heads * size})


def test_fp8_attention_backward_applies_each_scale():
    shape, names = (1, 1, 4, 16), ["q", "k", "v", "dO"]
    codes = dict(zip(names, torch.randn(4, *shape).to(torch.float8_e4m3fn), strict=True))
    descales = dict(zip([*names, "o", "s", "dP"], [0.5, 0.25, 2, 4, 8, 0.5, 0.125], strict=True))
    numbers = {f"descale_{name}": value for name, value in descales.items()}
    numbers |= {"scale_s": 2, "scale_dP": 8, "scale_dQ": 3, "scale_dK": 5, "scale_dV": 7}
    q, k, v, grad = (codes[name].double() * descales[name] for name in names)
    attention = functools.partial(functional.scaled_dot_product_attention, scale=1)
    given = codes | {"o": attention(q, k, v) / 8, "stats": (q @ k.mT).logsumexp(3, keepdim=True)}
    given |= {name: torch.full((1, 1, 1, 1), value, dtype=F64) for name, value in numbers.items()}
    found = computed(
        lambda graph, **ports: graph.sdpa_fp8_backward(**ports)[:6], [shape] * 3, **given
    )
    expected = gradients(attention, grad, q, k, v)
    close(found[:3], [each * gain for each, gain in zip(expected, (3, 5, 7), strict=True)])
    close([amax.reshape(()) for amax in found[3:]], [each.abs().max() for each in expected])


def operands(batch=2, heads=3, queries=5, keys=7):
    q, k = randn(batch, heads, queries, 4), randn(batch, heads, keys, 4)
    return {"q": q, "k": k, "v": randn(batch, heads, keys, 6)}


def forward(values, kind="SDPA", **attributes):
    return results_of(attention.forward, kind, values, **attributes)


def number(value):
    return torch.full((1, 1, 1, 1), value, dtype=F64)


def test_the_statistics_of_each_row_count_its_sink():
    values = operands() | {"sink_token": doubles([-9, 0.5, 9]).view(1, 3, 1, 1)}
    scores = values["q"] @ values["k"].mT
    logits = torch.cat([scores, values["sink_token"].expand(2, 3, 5, 1)], 3)
    top, total = logits.amax(3, keepdim=True), logits.exp().sum(3, keepdim=True)
    found = forward(values, generate_stats=True, implementation="AUTO")
    close([found["Stats"], found["score_max"]], [total.log(), top])
    close(found["score_sum_exp"], total / top.exp())
    close(found["Amax_S"], number((scores.exp() / total).max()))
    close(forward(values, stats_use_log2=True)["Stats"], total.log2())


def test_in_fp8_each_scale_applies_and_the_amax_comes_before_the_last():
    values = operands()
    numbers = {"descale_q": 0.5, "descale_k": 0.7, "descale_v": -3, "attn_scale": 1.3}
    numbers |= {"scale_s": 5, "descale_s": 0.6, "scale_o": 7}
    found = forward(values | {port: number(x) for port, x in numbers.items()}, "SDPA_FP8")
    y = sdpa(*values.values(), scale=0.5 * 0.7 * 1.3) * -3 * 5 * 0.6
    close([found["O"], found["Amax_O"]], [7 * y, number(y.abs().max())])


def test_in_mxfp8_blocks_run_along_the_head_but_for_v_along_the_keys():
    q, k, v = randn(1, 1, 3, 70) / 8, randn(1, 1, 66, 70), randn(1, 1, 66, 5)
    scales = {"descale_q": randn(1, 1, 3, 3), "descale_k": randn(1, 1, 66, 3)}
    scales["descale_v"] = randn(1, 1, 3, 5)
    found = forward({"q": q, "k": k, "v": v} | scales, "SDPA_MXFP8")
    block = torch.arange(70) // 32
    q, k = q * scales["descale_q"][..., block], k * scales["descale_k"][..., block]
    close(found["O"], sdpa(q, k, v * scales["descale_v"][:, :, block[:66]]))


def test_k_and_v_may_have_different_numbers_of_heads():
    q, k, v = randn(1, 6, 5, 4), randn(1, 3, 7, 4), randn(1, 2, 7, 6)
    expected = sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(3, 1))
    close(forward({"q": q, "k": k, "v": v})["O"], expected)


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [
        (1, [8]),
        (3, [4, 8, 2]),
        (8, [1, 2, 3, 4, 5, 6, 7, 8]),
        (12, [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]),
    ],
)
def test_alibis_slopes_are_those_of_its_paper(heads, exponents):
    values = operands(1, heads)
    distance = torch.arange(7) - torch.arange(5)[:, None]
    bias = 2 ** -doubles(exponents).view(-1, 1, 1) * distance
    found = forward(values, use_alibi_mask=True)
    close(found["O"], sdpa(*values.values(), bias))
    close(found["Stats"], (values["q"] @ values["k"].mT + bias).logsumexp(3, keepdim=True))


@pytest.mark.parametrize("is_cumulative", [False, True])
def test_rows_past_a_length_are_nan_and_rows_with_no_key_are_zero(is_cumulative):
    values = operands(batch=4)
    q, k, v = values.values()
    if is_cumulative:
        values |= {
            "cu_seq_len_q": lengths(0, 5, 8, 10, 10),
            "cu_seq_len_kv": lengths(0, 7, 11, 11, 13),
        }
    else:
        values |= {"seq_len_q": lengths(5, 3, 2, 0), "seq_len_kv": lengths(7, 4, 0, 2)}
    found = forward(values, use_padding_mask=True)
    expected = torch.full((4, 3, 5, 6), math.nan, dtype=F64)
    expected[0], expected[2, :, :2] = sdpa(q[0], k[0], v[0]), 0
    expected[1, :, :3] = sdpa(q[1, :, :3], k[1, :, :4], v[1, :, :4])
    close(found["O"], expected, equal_nan=True)
    close(found["Amax_O"], number(expected[expected.isfinite()].abs().max()))
    close(forward(values)["O"], sdpa(q, k, v))  # Without the mask, lengths count for nothing.


def test_the_amax_of_a_result_that_is_all_padding_is_zero():
    values = operands(batch=1) | {"seq_len_q": lengths(0)}
    assert forward(values, use_padding_mask=True)["Amax_O"] == 0


@pytest.mark.parametrize(("port", "length", "most"), [("q", -1, 5), ("q", 6, 5), ("kv", 8, 7)])
def test_a_length_outside_the_tensor_is_refused(port, length, most):
    with pytest.raises(db.ArgumentError, match=f"seq_len_{port} is outside 0 to {most}"):
        forward(operands() | {f"seq_len_{port}": lengths(2, length)}, use_padding_mask=True)


@pytest.mark.parametrize("count", [1, 3])
def test_each_sequence_needs_one_length(count):
    given = {"seq_len_q": lengths(*[4] * count), "seq_len_kv": lengths(*[4] * count)}
    with pytest.raises(db.ArgumentError, match=f"each of the 2 sequences, but gives {count}"):
        forward(operands() | given, use_padding_mask=True)


def paged(k_pages, v_pages=(0, 1, 2), **attributes):
    values = operands(batch=6, heads=2, keys=3)
    values["q"] = values["q"][:1]
    tables = {"paged_attention_k_table": k_pages, "paged_attention_v_table": v_pages}
    tables = {port: doubles(pages).view(1, 1, -1, 1) for port, pages in tables.items()}
    return values.values(), forward(values | tables, **attributes)["O"]


@pytest.mark.parametrize(("limit", "keys"), [(None, 9), (7, 7), (6, 6), (4, 4)])
def test_without_lengths_a_paged_sequence_fills_its_shorter_table_or_its_limit(limit, keys):
    k_pages = [5, 0, 3 if keys > 6 else 99, 99]
    (q, k, v), y = paged(k_pages, [1, 4, 2], paged_attention_max_seq_len_kv=limit)
    k, v = torch.cat([k[5], k[0], k[3]], 1), torch.cat([v[1], v[4], v[2]], 1)
    close(y[0], sdpa(q[0], k[:, :keys], v[:, :keys]))


@pytest.mark.parametrize("page", [-1, 6, 7])
def test_a_page_outside_the_cache_is_refused(page):
    with pytest.raises(db.ArgumentError, match="sequence 0 is outside the 6 of k"):
        paged([0, page, 1])


def backward(values, grad, kind="SDPA_BWD", numbers=(), **attributes):
    saved = forward(values, **attributes)
    given = values | {"o": saved["O"], "stats": saved["Stats"], "dO": grad} | dict(numbers)
    return results_of(attention.backward, kind, given, **attributes)


@pytest.mark.parametrize("shape", [(3, 4, 5, 7), (1, 4, 1, 7), (3, 1, 5, 7), (1, 1, 5, 7)])
def test_a_broadcast_bias_gets_the_sum_of_its_gradients(shape):
    values, grad = operands(batch=3, heads=4) | {"bias": randn(shape)}, randn(3, 4, 5, 6)
    found = backward(values, grad)
    expected = gradients(sdpa, grad, *values.values())
    close([found[port] for port in ("dQ", "dK", "dV", "dBias")], list(expected))


def test_padding_has_no_gradient():
    values, grad = operands(), randn(2, 3, 5, 6)
    padded = values | {"seq_len_q": lengths(3, 2), "seq_len_kv": lengths(4, 0)}
    found = backward(padded, grad, use_padding_mask=True)

    def attend(q, k, v):
        return sdpa(q[0, :, :3], k[0, :, :4], v[0, :, :4])

    expected = gradients(attend, grad[0, :, :3], *values.values())
    close([found[port] for port in ("dQ", "dK", "dV")], list(expected))


def test_scales_of_the_probabilities_and_their_gradients_that_do_not_cancel_stay():
    values, grad = operands(), randn(2, 3, 5, 6)
    numbers = {"scale_s": 3, "descale_s": 0.7, "scale_dP": 5, "descale_dP": 0.3}
    numbers = {port: number(x) for port, x in numbers.items()}
    found = backward(values, grad, "SDPA_FP8_BWD", numbers, attn_scale=0.4)
    attend, bias = functools.partial(sdpa, scale=0.4), torch.zeros(2, 3, 5, 7, dtype=F64)
    of_q, of_k, of_v, of_scores = gradients(attend, grad, *values.values(), bias)
    close([found[port] for port in ("dQ", "dK", "dV")], [1.5 * of_q, 1.5 * of_k, 2.1 * of_v])
    close(found["amax_dP"], number(0.4 * of_scores.abs().max()))
