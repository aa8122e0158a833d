"""A cuDNN graph as plain records, and what a node's function is given."""

from types import SimpleNamespace

import cudnn
import pytest
import torch
from cases import meta
from user_graphs import BF16, F64, computed, lengths, node, tensor

import dtype_bridge as db
from dtype_bridge.graphs.custom.reference.graph import NodeCall, read_graph

KIND = cudnn.data_type


def declare(graph, name, dims=(2, 3, 8), data_type=KIND.HALF, **options):
    return graph.tensor(
        list(dims), list(torch.empty(dims).stride()), data_type, name=name, **options
    )


def read(graph, y):
    y.set_output(True).set_name("y").set_data_type(KIND.BFLOAT16)
    for each in graph.nodes:
        each.infer_properties(graph.context)
    return read_graph(graph)


def test_nodes_keep_their_order_and_share_their_tensors():
    graph = db.pygraph("h100")
    x, shift = declare(graph, "x"), declare(graph, "shift", (1, 1, 1), is_pass_by_value=True)
    total = graph.add(x, shift, compute_data_type=KIND.FAST_FLOAT_FOR_FP8, name="sum")
    found = read(graph, graph.mul(total, x, compute_data_type=KIND.INT32))
    add, mul = found.nodes
    assert (add.kind, add.name, add.attributes["mode"]) == ("POINTWISE", "sum", "add")
    assert (add.compute.name, mul.compute.name) == ("float32", "int32")
    (x, shift), (y,), total = found.inputs, found.outputs, add.outputs["OUT_0"]
    assert list(mul.inputs.values()) == [total, x] and total.is_virtual
    assert (x.name, x.format.name, x.shape, x.strides) == ("x", "float16", (2, 3, 8), (24, 8, 1))
    assert (x.by_value, shift.by_value, x.constant, x.reordering) == (False, True, None, None)
    assert not (x.has_packed_bits or x.tiles_span_heads or x.ragged_offsets)
    assert (y.name, y.format.name) == ("y", "bfloat16")
    assert [found.maker_of(each) for each in (x, total, y)] == [None, add, mul]


def test_a_constant_is_held_in_float64_and_is_no_input():
    graph = db.pygraph("h100")
    half = graph.tensor_scalar(0.5, cudnn.scalar_type.COMPILE_TIME_CONST)
    found = read(graph, graph.mul(declare(graph, "x", (1, 2, 3, 8)), half))
    constant = found.nodes[0].inputs["IN_1"]
    assert (constant.constant, constant.format.name) == (0.5, "float64")
    assert [each.name for each in found.inputs] == ["x"]


def test_ragged_offsets_are_an_input_and_enums_are_given_by_name():
    graph = db.pygraph("h100")
    offsets = declare(graph, "offsets", (3, 1, 1), KIND.INT32)
    tiles = cudnn.tensor_reordering.F8_128x4
    options = {"ragged_offset": offsets, "ragged_offset_multiplier": 24, "reordering_type": tiles}
    y = graph.reduction(declare(graph, "x", **options), mode=cudnn.reduction_mode.AMAX)
    found = read(graph, y.set_dim([1, 1, 1]).set_stride([1, 1, 1]))
    offsets, x = found.inputs
    assert (x.ragged_offsets, x.ragged_multiplier, x.reordering) == (offsets, 24, "F8_128x4")
    assert found.nodes[0].attributes["mode"] == "AMAX"


def fake_graph(kind, data_types, compute=None, **params):
    """The frontend's records, with none of its checks. The last of the ports is no node's."""
    ports = {
        port: cudnn.graph_types.Tensor(name=port, data_type=data_type, uid=uid)
        for uid, (port, data_type) in enumerate(data_types.items())
    }
    inputs = dict(list(ports.items())[:-1])
    fields = {"name": "n", "compute_data_type": compute, "outputs": {}, "params": params}
    only = SimpleNamespace(node_type=SimpleNamespace(name=kind), inputs=inputs, **fields)
    return SimpleNamespace(nodes=[only], tensors=ports)


@pytest.mark.parametrize(
    ("kind", "is_packed"), [("LAYERNORM", True), ("RMSNORM_BWD", True), ("MATMUL", False)]
)
def test_booleans_are_packed_only_beside_a_norm(kind, is_packed):
    types = {"mask": KIND.BOOLEAN, "x": KIND.HALF, "w": KIND.BFLOAT16, "unused": KIND.HALF}
    found = read_graph(fake_graph(kind, types))
    assert [each.has_packed_bits for each in found.inputs] == [is_packed, False, False]


@pytest.mark.parametrize("kind", ["SDPA_MXFP8", "SDPA_FP8", "SDPA_MXFP8_BWD"])
def test_only_the_mxfp8_scales_of_v_span_heads(kind):
    found = read_graph(
        fake_graph(kind, dict.fromkeys(["descale_k", "descale_v", "unused"], KIND.FLOAT))
    )
    assert [each.tiles_span_heads for each in found.inputs] == [False, kind == "SDPA_MXFP8"]


@pytest.mark.parametrize(("option", "names"), [(abs, ["q", "cap"]), (3, ["q"])])
def test_with_a_callback_every_declared_tensor_is_an_input(option, names):
    found = read_graph(fake_graph("SDPA", {"q": KIND.HALF, "cap": KIND.FLOAT}, score_mod=option))
    assert [each.name for each in found.inputs] == names


@pytest.mark.parametrize("unset", [None, KIND.NOT_SET])
def test_dims_and_a_compute_type_may_be_unset_but_not_a_tensors_type(unset):
    found = read_graph(fake_graph("MATMUL", {"A": KIND.HALF, "unused": unset}, compute=unset))
    assert (found.nodes[0].compute, found.inputs[0].dims) == (None, None)
    with pytest.raises(db.ArgumentError, match="A has no data type"):
        read_graph(fake_graph("MATMUL", {"A": unset, "unused": unset}))


def test_a_record_is_by_default_a_plain_input():
    x = tensor((3,))
    assert (x.is_virtual, x.by_value, x.has_packed_bits, x.tiles_span_heads) == (False,) * 4
    assert x.ragged_multiplier == 1


def test_a_node_names_the_port_of_each_of_its_results():
    outputs = {"Y": tensor(), "scale": tensor()}
    assert list(map(node("QUANTIZE", outputs=outputs).port_of, outputs.values())) == ["Y", "scale"]


def call_with(outputs=(), **attributes):
    return NodeCall(node("SDPA", {"q": tensor()}, outputs, **attributes), {"q": meta(F64, 3)})


def test_a_call_gives_its_values_and_names_what_it_lacks():
    call = call_with({"O": tensor((3, 5)), "Stats": tensor()})
    assert call.tensor("q").shape == (3,) and call.optional("bias") is None
    assert call.device.type == "meta" and call.output_shape("O") == (3, 5)
    with pytest.raises(db.ArgumentError, match="n lacks its k"):
        call.tensor("k")
    with pytest.raises(db.ArgumentError, match="needs its dims"):
        call.output_shape("Stats")


def test_an_attribute_is_the_first_of_its_spellings_that_is_set():
    call = call_with(unset=None, zero=0, five=5)
    assert call.attribute("absent", "unset", "zero", "five", default=9) == 0
    assert call.attribute("absent", "unset", default=9) == 9


def test_a_node_is_refused_until_all_that_it_has_is_read_or_made():
    outputs = {"O": tensor(), "Stats": tensor(is_virtual=True)}
    call = call_with(outputs, off=False, unset=None, bound=0, dropout_rate=0.1, causal=True)
    steps = {"q": "q", "bound": "bound", "dropout_rate": "dropout, which is random"}
    for name, named in (steps | {"causal": "causal", "no port": "O"}).items():
        with pytest.raises(db.UnsupportedGraphError, match=rf"does not compute {named} \(in n\)"):
            call.check_all_read([])
        call.attribute(name)
    call.check_all_read(["O"])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (lambda graph, seed: {"dropout": (0.1, seed, seed)}, "dropout, which is random"),
        (lambda graph, seed: {"score_mod": lambda graph, scores: graph.tanh(scores)}, "score_mod"),
        (lambda graph, seed: {"block_mask": seed}, "block_mask"),
    ],
)
def test_what_it_does_not_know_is_named(options, named):
    def build(graph, q, k, v, seed):
        return graph.sdpa(q, k, v, generate_stats=False, **options(graph, seed))

    with pytest.raises(db.UnsupportedGraphError, match=named):
        computed(
            build,
            [(1, 1, 8, 16)],
            BF16,
            **dict.fromkeys("qkv", torch.ones(1, 1, 8, 16, dtype=BF16)),
            seed=lengths(1).long(),
        )
