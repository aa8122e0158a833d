"""attention as a cuDNN graph, computed by the reference, against float64."""

import described
import pytest
import torch
from cases import ATTENTION_KINDS, BF16, E4M3, attentions, exact, meta
from hypothesis import given, settings
from hypothesis import strategies as st
from lowered import LoweredCall, assert_every_graph_computes, graphs_of
from route_problems import assert_near, problem_and_operands, problem_of, varied

import dtype_bridge as db
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature
from dtype_bridge.graphs.routes.cudnn.lowering import attention
from dtype_bridge.graphs.runtime.route import Upcast


@pytest.mark.slow
@pytest.mark.parametrize("kinds", ATTENTION_KINDS, ids=str)
@settings(max_examples=1 + settings().max_examples // 50)
@given(st.data())
def test_every_graph_computes_any_attention(kinds, data):
    assert_every_graph_computes(data.draw(attentions(kinds)))


HALF, FLOAT = torch.float16, torch.float32
FP8, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"


def operands(
    kind, queries=5, keys=7, heads=6, key_heads=3, size=32, value_size=None, v_axis=-1, batch=2
):
    q = varied(BF16, batch, heads, queries, size) / 32  # So that no one key takes all the weight.
    q = q.to(kind) if isinstance(kind, torch.dtype) else db.quantize(q, kind)
    k = varied(kind, batch, key_heads, keys, size, source=BF16)
    v = varied(kind, batch, key_heads, keys, value_size or size, source=BF16, axis=v_axis)
    return q, k, v


def attended(q, k, v, is_causal=False, scale=None, lengths=None, window=None, sinks=None):
    q, k, v = exact(q), exact(k), exact(v)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    row, key = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    count = k.shape[2] if lengths is None else lengths.view(-1, 1, 1, 1)
    last = row + count - q.shape[2] if is_causal == "bottom_right" else row
    is_seen = (key < count) & (key <= last) if is_causal else key < count
    if window:
        is_seen = is_seen & (key > last - window)
    weights = scores.exp() * is_seen
    sink = 0 if sinks is None else sinks.double().exp().view(-1, 1, 1)
    return weights @ v / (weights.sum(-1, keepdim=True) + sink)


def checked(q, k, v, gpu="b200", tolerance=2**-7, **options):
    """Returns the one graph, once it has given the right result."""
    (graph,) = graphs_of(db.attention, q, k, v, gpu=gpu, **options)
    y = graph.result()
    assert y.dtype == options.pop("out_dtype", q.dtype if q.dtype.itemsize > 1 else BF16)
    assert y.is_contiguous()
    assert_near(y, attended(q, k, v, **options), tolerance)
    return graph


def inputs_of(graph):
    """Returns the values of the graph's inputs, by their names."""
    values = list(graph.operands)
    for source in graph.shared:
        values.append(source.value(values))
    return {port.name: source.value(values) for port, source in graph.inputs}


def test_16_bits_are_one_node_that_reads_and_writes_in_place():
    graph = checked(*operands(HALF, size=16, value_size=24))
    assert graph.layouts == {
        "q": ("float16", (2, 6, 5, 16), (480, 80, 16, 1)),
        "k": ("float16", (2, 3, 7, 16), (336, 112, 16, 1)),
        "v": ("float16", (2, 3, 7, 24), (504, 168, 24, 1)),
        "out": ("float16", (2, 6, 5, 24), (720, 120, 24, 1)),
    }
    assert graph.node_of("sdpa").attributes == {"attn_scale": 0.25, "generate_stats": False}
    assert (graph.copied, graph.final_steps, graph.features) == (set(), [], set())
    assert (graph.upcast, graph.reason) == (Upcast.NONE, "The GPU multiplies in float16.")


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.05},
        {"is_causal": "bottom_right"},
        {"is_causal": "bottom_right", "window": 3},
        {"sinks": torch.arange(12.0).half()[::2]},
        {"lengths": torch.tensor([7, 3])},
        {"out_dtype": FLOAT},
        {"out_dtype": HALF},
    ],
)
def test_each_option_reaches_the_node(options):
    assert checked(*operands(BF16), **options).operations == ["sdpa"]


@pytest.mark.parametrize(
    ("strides", "offset", "is_copied"),
    [
        ((2000, 400, 32, 1), 0, False),
        ((672, 32, 96, 1), 8, False),
        ((2000, 400, 40, 1), 0, False),
        ((2000, 400, 32, 1), 4, True),
        ((672, 224, 32, 1), 4, True),
        ((2000, 400, 36, 1), 0, True),
        ((2001, 400, 32, 1), 0, True),
        ((0, 400, 32, 1), 0, True),
        ((2000, 480, 64, 2), 0, True),
        ((2000, 480, 64, 0), 0, True),
    ],
)
def test_a_cache_is_read_where_it_lies_if_its_strides_are_aligned(strides, offset, is_copied):
    q, k, v = operands(BF16)
    k = torch.randn(4000, dtype=BF16).as_strided(k.shape, strides, offset)
    graph = checked(q, k, v)
    assert graph.copied == ({"k"} if is_copied else set())
    assert graph.layouts["k"][2] == ((672, 224, 32, 1) if is_copied else strides)


def test_a_contiguous_operand_has_dense_strides_on_its_axes_of_size_one():
    q, k, v = operands(BF16, batch=1)
    assert checked(q, k.as_strided(k.shape, (8, 224, 32, 1)), v).layouts["k"][2] == (
        672,
        224,
        32,
        1,
    )


def test_lengths_and_pages_are_kept_inside_the_cache():
    q, pages = varied(BF16, 2, 3, 5, 32), varied(BF16, 9, 3, 4, 32)
    table = torch.tensor([[8, 0, 99], [-5, 3, 4]])
    (graph,) = graphs_of(
        db.attention, q, pages, pages, lengths=torch.tensor([50, -2]), block_table=table
    )
    inputs = inputs_of(graph)
    assert inputs["q.lengths"].tolist() == [5, 5] and inputs["k.lengths"].tolist() == [12, 0]
    assert inputs["block_table"].tolist() == [[8, 0, 8], [0, 3, 4]]
    assert (
        graph.layouts["q.lengths"][:2] == graph.layouts["k.lengths"][:2] == ("int32", (2, 1, 1, 1))
    )
    assert graph.layouts["block_table"][:2] == ("int32", (2, 1, 3, 1))
    assert graph.nodes[0].attributes["paged_attention_max_seq_len_kv"] == 12
    assert graph.nodes[0].attributes["use_padding_mask"] is True


def test_pages_are_read_in_the_order_of_their_table():
    q, k, v = varied(BF16, 2, 3, 5, 32) / 32, varied(BF16, 9, 3, 4, 32), varied(BF16, 9, 3, 4, 32)
    table, lengths = torch.tensor([[8, 0, 2], [5, 3, 4]]), torch.tensor([11, 6])
    (graph,) = graphs_of(db.attention, q, k, v, lengths=lengths, block_table=table)
    k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in (k, v))
    assert_near(graph.result(), attended(q, k, v, lengths=lengths), 2**-7)


def test_sinks_are_float32_with_one_for_each_head():
    (graph,) = graphs_of(db.attention, *operands(BF16), sinks=torch.ones(6, dtype=BF16))
    assert graph.layouts["sinks"][:2] == ("float32", (1, 6, 1, 1))


@pytest.mark.parametrize(("queries", "counts"), [(3, 3), (1, 3)])
def test_padded_operands_tell_how_many_rows_and_keys_count(queries, counts):
    problem, given = problem_and_operands(db.attention, *operands(BF16, queries, key_heads=2))
    padded = problem.operator.padded(problem.options, given)
    (description,) = attention.lower(problem.bucketed, find_gpu("b200"))
    graph = LoweredCall(description, padded, described.target("b200"))
    inputs = inputs_of(graph)
    assert inputs["q.lengths"][:2].tolist() == [counts] * 2 and inputs["k.lengths"][
        :2
    ].tolist() == [7, 7]
    assert graph.features == set() and ("q.lengths" in graph.copied) == (queries == 1)
    assert_near(graph.result()[:, :, :queries], attended(*given[:3]), 2**-7)


@pytest.mark.parametrize(
    ("gpu", "kind", "key_heads", "options", "posed"),
    [
        ("b200", BF16, 2, {}, (2, 3)),
        ("b200", BF16, 2, {"is_causal": "bottom_right"}, (2, 3)),
        ("b200", BF16, 2, {"lengths": torch.tensor([7, 3])}, (2, 3)),
        ("b200", BF16, 2, {"is_causal": True}, (6, 2)),
        ("b200", BF16, 6, {"is_causal": "bottom_right"}, (6, 2)),
        ("b200", BF16, 2, {"is_causal": "bottom_right", "window": 3}, (6, 1)),
        ("b200", BF16, 2, {"sinks": torch.arange(6.0)}, (6, 1)),
        ("h100", BF16, 2, {}, (6, 1)),
        ("h100", "fp8", 2, {"is_causal": "bottom_right"}, (2, 3)),
        ("b200", E4M3, 6, {}, (6, 2)),
        ("b200", "mxfp8", 2, {}, (2, 3)),
        ("b200", "mxfp8", 6, {}, (6, 2)),
    ],
)
def test_one_query_is_posed_as_several_rows_where_cudnn_needs_that(
    gpu, kind, key_heads, options, posed
):
    q, k, v = operands(kind, queries=1, key_heads=key_heads, v_axis=-2)
    graph = checked(q, k, v, gpu, 2**-7 if kind == BF16 else 2**-3, **options)
    assert graph.layouts["q"][1] == graph.layouts["out"][1] == (2, *posed, 32)
    assert (Feature.ONE_QUERY in graph.features) == (posed == (6, 1))


@pytest.mark.parametrize(
    ("gpu", "kind", "out_dtype", "written"),
    [
        ("b200", "fp8", HALF, "float16"),
        ("b200", E4M3, FLOAT, "bfloat16"),
        ("h100", "fp8", BF16, FP8),
        ("rtx5090", E4M3, FLOAT, FP8),
    ],
)
def test_fp8_writes_16_bits_where_it_can_and_else_codes_under_the_scale_of_v(
    gpu, kind, out_dtype, written
):
    q, k, v = operands(kind)
    graph = checked(q, k, v, gpu, 2**-3, is_causal=True, out_dtype=out_dtype)
    assert graph.layouts["out"][0] == written and graph.features == {Feature.FP8_ATTENTION}
    assert graph.reason.startswith("The GPU multiplies in FP8.")
    assert ("rounds the output to FP8" in graph.reason) == (written == FP8)
    node, inputs = graph.node_of("sdpa_fp8"), inputs_of(graph)
    assert [port.shape for port in node.results[1:]] == [(), (1, 1, 1, 1), (1, 1, 1, 1)]
    assert {graph.layouts[name][1] for name in node.inputs[3:]} == {(1, 1, 1, 1)}
    scales = [getattr(x, "scale", 1) for x in (q, k, v)]
    out_scale = 1 / scales[2] if written == FP8 else 1
    assert [inputs[name] for name in node.inputs[3:]] == [*scales, 1 / 256, 256, out_scale]


@pytest.mark.parametrize(("v_axis", "keys", "blocks"), [(-2, 150, 8), (-1, 70, 4), (-2, 128, 4)])
def test_mxfp8_has_tiles_of_scales_and_those_of_v_run_along_the_sequence(v_axis, keys, blocks):
    graph = checked(*operands("mxfp8", keys=keys, size=64, v_axis=v_axis), tolerance=2**-3)
    assert graph.layouts["q.scale"] == (E8M0, (2, 6, 128, 4), (3072, 512, 4, 1))
    assert graph.layouts["v.scale"] == (
        E8M0,
        (2, 3, blocks, 128),
        (384 * blocks, 128 * blocks, 1, blocks),
    )
    assert [port.name for port in graph.ports if port.swizzled] == ["q.scale", "k.scale", "v.scale"]
    assert ("scaled again" in graph.reason) == (v_axis == -1)
    assert len(graph.node_of("sdpa_mxfp8").results) == 3 and graph.layouts["out"][0] == "bfloat16"


def on_meta(*shape):
    return meta(torch.int32, *shape)


PAGED = {"lengths": on_meta(2), "block_table": on_meta(2, 3)}


@pytest.mark.parametrize(
    ("gpu", "kind", "sizes", "options", "is_taken"),
    [
        ("a100", BF16, (8, 24), {}, True),
        ("a100", BF16, (12, 8), {}, False),
        ("a100", BF16, (8, 4), {}, False),
        ("a100", BF16, (9, 9), {}, False),
        ("b200", "fp8", (16, 48), {}, True),
        ("b200", "fp8", (24, 16), {}, False),
        ("b200", "mxfp8", (32, 96), {}, True),
        ("b200", "mxfp8", (32, 48), {}, False),
        ("l40s", "fp8", (32, 32), {}, False),
        ("h100", "mxfp8", (32, 32), {}, False),
        ("b200", FLOAT, (32, 32), {}, False),
        ("b200", BF16, (32, 32), {"softcap": 5.0}, False),
        ("b200", "fp8", (32, 32), PAGED, False),
        ("b200", "fp8", (32, 32), {"sinks": meta(FLOAT, 4)}, False),
        ("b200", "fp8", (32, 32), {"is_causal": True, "window": 3}, False),
        ("b200", "fp8", (32, 32), {"is_causal": "bottom_right", "lengths": on_meta(2)}, True),
        ("h100", "fp8", (32, 32), {"is_causal": "bottom_right"}, False),
        ("h100", BF16, (32, 32), {"is_causal": "bottom_right"}, True),
        ("b200", "mxfp8", (32, 32), {"lengths": on_meta(2)}, False),
    ],
)
def test_there_is_a_graph_only_for_what_the_gpus_kernels_take(gpu, kind, sizes, options, is_taken):
    size, value_size = sizes
    q, k, v = meta(kind, 2, 4, 2, size), meta(kind, 2, 4, 7, size), meta(kind, 2, 4, 7, value_size)
    assert len(graphs_of(db.attention, q, k, v, gpu=gpu, **options)) == (1 if is_taken else 0)


def test_an_mxfp8_cache_is_taken_if_v_needs_no_new_scales_and_so_are_padded_operands():
    q, v = meta("mxfp8", 2, 4, 7, 32), meta("mxfp8", 2, 4, 7, 32, axis=-2)
    assert len(graphs_of(db.attention, q, q, v, lengths=on_meta(2))) == 1
    assert (
        len(list(attention.lower(problem_of(db.attention, q, q, q).bucketed, find_gpu("b200"))))
        == 1
    )


@pytest.mark.parametrize(
    ("size", "value_size", "options", "features"),
    [
        (64, 256, {}, "ONE_QUERY WIDE_VALUE_HEADS"),
        (256, 256, {}, "ONE_QUERY"),
        (64, 64, {"lengths": on_meta(2)}, "ONE_QUERY EMPTY_SEQUENCES"),
        (64, 64, PAGED, "ONE_QUERY EMPTY_SEQUENCES PAGED_QUERY"),
    ],
)
def test_a_graph_has_the_features_that_known_faults_go_by(size, value_size, options, features):
    q, k, v = meta(BF16, 2, 4, 1, size), meta(BF16, 2, 4, 8, size), meta(BF16, 2, 4, 8, value_size)
    (graph,) = graphs_of(db.attention, q, k, v, gpu="h100", **options)
    assert {feature.name for feature in graph.features} == set(features.split())
