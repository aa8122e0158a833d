"""What in a user's graph cuDNN would get wrong without a word, or crash on."""

import cudnn
import pytest
import torch
from cases import exact, meta
from user_graphs import BF16, close, graph_of, node, reference_of, tensor

import dtype_bridge as db
from dtype_bridge.graphs.custom import hazards
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature


def copying(x=None, y=None):
    x, y = x or tensor((3, 5), name="x"), y or tensor((3, 5), name="y")
    return graph_of(node("POINTWISE", {"x": x}, {"OUT_0": y}))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (copying(x=tensor((3, 0), name="x")), "x is empty"),
        (copying(y=tensor(name="y")), "y is empty"),
        (copying(x=tensor((3, 5), name="y")), r"name of its own, but they are \['y', 'y'\]"),
        (copying(x=tensor((3, 5), name="")), "name of its own"),
        (copying(y=tensor((3, 5), is_virtual=True)), "has no output.*set_output"),
        (copying(y=tensor((3, 5), strides=(0, 1), name="y")), r"y has strides \[0, 1\]"),
    ],
)
def test_a_graph_that_is_wrong_anywhere_is_refused(graph, message):
    with pytest.raises(db.ArgumentError, match=message):
        hazards.check_tensors(graph)


def test_an_input_may_be_expanded():
    assert hazards.check_tensors(copying(x=tensor((3, 1, 5), strides=(0, 0, 1), name="x"))) is None


def dequantizing(codes, scales, block_size, is_transposed=False, reordering="F8_128x4"):
    _, rows, columns = scales
    strides = (rows * columns, 1, rows) if is_transposed else None
    inputs = {
        "input": tensor(codes, name="codes"),
        "descale": tensor(scales, strides=strides, name="scales", reordering=reordering),
    }
    outputs = {"OUT_0": tensor(codes, name="y")}
    return graph_of(node("BLOCK_SCALE_DEQUANTIZE", inputs, outputs, block_size=block_size))


@pytest.mark.parametrize(
    ("codes", "block_size", "is_transposed", "tiles"),
    [
        ((3, 129, 65), [1, 16], False, (256, 8)),
        ((3, 128, 64), 16, False, (128, 4)),
        ((3, 300, 200), [32, 1], True, (12, 256)),
        ((3, 300, 200), [32], True, (12, 256)),
        ((3, 300, 200), 32, True, (12, 256)),
    ],
)
def test_swizzled_scales_are_declared_as_whole_tiles(codes, block_size, is_transposed, tiles):
    rows, columns = tiles
    for batch in 1, 3:
        hazards.check_tensors(dequantizing(codes, (batch, *tiles), block_size, is_transposed))
    for scales in (3, rows + 1, columns), (3, rows, columns + 4), (3, rows, columns - 1):
        graph = dequantizing(codes, scales, block_size, is_transposed)
        with pytest.raises(db.ArgumentError, match=rf"are \[3, {rows}, {columns}\]"):
            hazards.check_tensors(graph)


def test_plain_scales_need_no_padding():
    graph = dequantizing((1, 5, 32), (1, 5, 2), [1, 16], reordering=None)
    assert hazards.check_tensors(graph) is None


def test_one_block_size_serves_both_operands_of_a_matmul():
    a, b = (db.quantize(torch.randn(rows, 160), "mxfp8", swizzle=True) for rows in (70, 48))
    graph, tiles = db.pygraph("b200"), {"reordering_type": cudnn.tensor_reordering.F8_128x4}
    given = {"a": a.data[None], "a_scales": a.scale.view(1, 128, 8)}
    given |= {"b": b.data[None].mT, "b_scales": b.scale.view(1, 128, 8).mT}
    operands = [
        graph.block_scale_dequantize(
            db.cudnn_tensor(graph, given[name], name),
            db.cudnn_tensor(graph, given[f"{name}_scales"], f"{name}_scales", **tiles),
            block_size=[32],
        )
        for name in "ab"
    ]
    db.cudnn_output(graph, graph.matmul(*operands), "y", "fp32")
    close(reference_of(graph)(**given)["y"][0].double(), exact(a) @ exact(b).mT)


def test_scales_declared_without_their_padding_are_refused():
    graph, kind = db.pygraph("b200"), cudnn.data_type
    tiles = {"reordering_type": cudnn.tensor_reordering.F8_128x4}
    codes = graph.tensor([1, 200, 256], [51200, 256, 1], kind.FP4_E2M1, name="codes")
    scales = graph.tensor([1, 200, 16], [3200, 16, 1], kind.FP8_E4M3, name="scales", **tiles)
    a = graph.block_scale_dequantize(codes, scales, block_size=[1, 16])
    b = graph.tensor([1, 256, 64], [16384, 1, 256], kind.BFLOAT16, name="b")
    graph.matmul(a, b).set_output(True).set_data_type(kind.BFLOAT16).set_name("y")
    with pytest.raises(db.ArgumentError, match=r"whole tiles .* are \[1, 256, 16\]"):
        db.check(graph)


def test_an_output_whose_values_would_share_memory_is_refused():
    x, w, other = meta(BF16, 64, 128), meta(BF16, 32, 128), meta(BF16, 1, 1, 32).expand(1, 64, 32)
    graph = db.pygraph("h100")
    y = graph.add(db.cudnn_matmul(graph, x, w.mT), db.cudnn_tensor(graph, other, "other"))
    y.set_output(True).set_data_type(db.library_type("bf16")).set_name("y")
    with pytest.raises(db.ArgumentError, match="share memory.*unexpanded"):
        db.compile(graph)


def fanned_out(*widths):
    """Each layer has so many nodes, which all read the first result of the layer before."""
    graph = db.pygraph("b200")
    x = first = db.cudnn_tensor(graph, meta(BF16, 1, 8, 8), "x")
    for width in widths:
        x, *_ = [graph.add(x, first) for _ in range(width)]
    return graph


@pytest.mark.parametrize(
    ("widths", "branches"),
    [((), None), ((12,), None), ((12, 12, 12, 12), None), ((1,) * 30, None), ((13,), 13),
     ((2, 1, 14, 3), 14)],
)  # fmt: skip
def test_up_to_12_branches_may_lie_side_by_side(widths, branches):
    reason = branches and f"It has {branches} branches side by side, and cuDNN can read 12."
    assert hazards.too_many_branches(fanned_out(*widths)) == reason


def test_a_graph_of_many_branches_is_refused_before_cudnn_runs_out_of_memory():
    graph = db.pygraph("b200")
    x = db.cudnn_tensor(graph, torch.ones(1, 8, 8), "x")
    for number in range(30):
        db.cudnn_output(graph, graph.relu(x), f"y{number}", "fp32")
    assert "30 branches" in db.check(graph).reason


def attention(
    kind="SDPA", queries=1, dtype="bfloat16", sizes=(64, 64), ragged="", ports=(), **attributes
):
    shapes = {"q": (3, 4, queries, sizes[0]), "k": (3, 4, 9, sizes[0]), "v": (3, 4, 9, sizes[1])}
    inputs = {
        port: tensor(shape, dtype, ragged_offsets=tensor() if port in ragged else None)
        for port, shape in shapes.items()
    }
    inputs |= {port: tensor(dtype=port_type) for port, port_type in dict(ports).items()}
    return node(kind, inputs, **attributes)


DEQUANTIZE = node("BLOCK_SCALE_DEQUANTIZE")


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([DEQUANTIZE, node("MOE_GROUPED_MATMUL", mode="SCATTER")], "with SCATTER"),
        (
            [DEQUANTIZE, node("MOE_GROUPED_MATMUL", mode="GATHER"), node("POINTWISE", mode="add")],
            None,
        ),
        ([node("BATCHNORM"), node("MOE_GROUPED_MATMUL", mode="SCATTER")], None),
        ([attention("SDPA_MXFP8")], "with one query row"),
        ([attention("SDPA_MXFP8", queries=2), attention("SDPA_FP8"), attention("TRANSPOSE")], None),
    ],
)
def test_the_two_known_crashes_are_foreseen(nodes, reason):
    found = hazards.crash_in(graph_of(*nodes))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("only", "names"),
    [
        (attention(queries=5), ""),
        (attention(), "ONE_QUERY"),
        (attention(queries=5, sizes=(128, 192)), "WIDE_VALUE_HEADS"),
        (attention(queries=5, sizes=(192, 192)), ""),
        (attention(queries=5, use_padding_mask=True), "EMPTY_SEQUENCES"),
        (attention(ports={"paged_attention_k_table": "int32"}), "ONE_QUERY PAGED_QUERY"),
        (attention(ragged="k"), "ONE_QUERY DENSE_QUERY_ON_RAGGED_KEYS"),
        (attention(ragged="v"), "ONE_QUERY DENSE_QUERY_ON_RAGGED_KEYS"),
        (attention(ragged="qkv"), "ONE_QUERY RAGGED_QUERIES"),
        (attention(queries=5, ports={"bias": "float32"}), "FLOAT32_BIAS"),
        (attention(queries=5, ports={"bias": "float16"}), ""),
        (attention(queries=5, ports={"bias": "float64"}), ""),
        (attention("SDPA_FP8", dtype="e4m3"), "FP8_ATTENTION UNPADDED_FP8_QUERY"),
        (attention("SDPA_FP8", dtype="e4m3", use_padding_mask=True), "FP8_ATTENTION"),
        (
            attention("SDPA_BWD", sizes=(256, 128), ragged="q", ports={"dO": "bfloat16"}),
            "WIDE_RAGGED_BACKWARD",
        ),
        (attention("MOE_GROUPED_MATMUL", dtype="e5m2"), "FP8_EXPERTS"),
        (attention("MOE_GROUPED_MATMUL"), ""),
        (attention("MATMUL", dtype="e4m3"), ""),
        (attention("POINTWISE", dtype="e4m3"), ""),
    ],
)
def test_a_node_has_the_features_on_which_cudnn_is_known_to_fail(only, names):
    assert hazards.features_of(graph_of(only)) == {Feature[name] for name in names.split()}


def test_the_features_of_several_nodes_add_up():
    graph = graph_of(attention(), attention(), attention(queries=5, use_padding_mask=True))
    assert hazards.features_of(graph) == {Feature.ONE_QUERY, Feature.EMPTY_SEQUENCES}


def test_a_product_multiplies_its_operands_types_unless_they_are_block_scaled():
    scaled, cast, other = tensor(dtype="float32"), tensor(dtype="bfloat16"), tensor(dtype="float16")
    graph = graph_of(
        node("BLOCK_SCALE_DEQUANTIZE", {"input": tensor(dtype="fp4")}, {"OUT_0": scaled}),
        node("POINTWISE", {"x": tensor(dtype="int8")}, {"OUT_0": cast}),
        node("BATCHNORM", outputs={"Y": other}),
        node("MATMUL", {"A": scaled, "B": cast}),
        node("CONV_WGRAD", {"image": tensor(dtype="e5m2"), "loss": other}),
    )
    assert hazards.multiplied_types(graph) == {"bfloat16", "float8_e5m2", "float16"}
