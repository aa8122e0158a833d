"""Stands in for cuDNN's launch: the reference computes the graph that a plan was built from."""

from dtype_bridge.graphs.custom.declared import overlaps_itself
from dtype_bridge.graphs.custom.reference.evaluation import Evaluation
from dtype_bridge.graphs.custom.reference.graph import read_graph

PRODUCTS = "MATMUL", "CONV_FPROP", "CONV_DGRAD"


def tensors(graph):
    ports = [(*node.inputs.values(), *node.outputs.values()) for node in graph.nodes]
    return list(dict.fromkeys(tensor for each in ports for tensor in each))


def override(graph, override_uids=(), override_shapes=(), override_strides=()):
    """What a launch with shape overrides sees. cuDNN works out the virtual tensors itself."""
    given = dict(
        zip(override_uids, zip(override_shapes, override_strides, strict=True), strict=True)
    )
    for tensor in tensors(graph) if given else ():
        dims, strides = ((), ()) if tensor.is_virtual else given[tensor.uid]
        tensor.dims, tensor.strides = tuple(dims) or None, tuple(strides)


def interpret(plan, buffers, workspace, overrides, tamper=lambda graph: None):
    """Also holds the launch to what cuDNN assumes and does not check."""
    graph = read_graph(plan.request.build())
    override(graph, **overrides)
    tamper(graph)
    real = [*graph.inputs, *graph.outputs]
    assert set(buffers) == {tensor.uid for tensor in real}
    assert all(tensor.by_value or buffers[tensor.uid].data_ptr() % 16 == 0 for tensor in real)
    assert not any(map(overlaps_itself, graph.outputs))
    for node in graph.nodes:
        assert node.kind not in PRODUCTS or node.compute.bits >= 32, "a narrow accumulator"
    evaluation = Evaluation(graph, buffers, workspace.device)
    for node in graph.nodes:
        if node.kind == "SDPA_FP8":
            assert evaluation.value_of(node.inputs["scale_s"]) <= 448, (
                "a probability would saturate"
            )
    evaluation.write(buffers)
