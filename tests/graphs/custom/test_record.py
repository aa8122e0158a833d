"""What is kept of a user's graph."""

import cudnn
import pytest
from cases import meta
from user_graphs import BF16, epilogue, reference_of

import dtype_bridge as db
from dtype_bridge.graphs.custom.record import open_record_of, record_of


def test_a_graph_computes_in_float32_unless_it_is_told_otherwise():
    assert db.pygraph("h100").context.compute_data_type == cudnn.data_type.FLOAT
    graph = db.pygraph("h100", compute_data_type=cudnn.data_type.HALF)
    assert graph.context.compute_data_type == cudnn.data_type.HALF


def test_each_graph_starts_with_an_empty_record_of_its_own():
    graph, other = db.pygraph("h100"), db.pygraph("h100")
    db.cudnn_matmul(other, meta(BF16, 8, 8), meta(BF16, 8, 8))
    record = open_record_of(graph)
    assert record is record_of(graph) and record.target.gpu.name == "h100"
    assert not (record.specs or record.values or record.products.nodes or record.is_planned)


@pytest.mark.parametrize("graph", [object(), 3, None, cudnn.pygraph])
def test_what_is_not_from_pygraph_is_refused(graph):
    with pytest.raises(db.ArgumentError, match="not a graph from dtype_bridge.pygraph"):
        db.check(graph)


def test_a_graph_is_for_its_own_gpu_or_one_that_takes_the_same_kernels():
    graph = db.pygraph("h100")
    assert record_of(graph, "h100") is record_of(graph, "h200") is record_of(graph)
    for other in "a100", "b200":
        with pytest.raises(db.ArgumentError, match="made for h100"):
            db.check(graph, other)


def test_a_compiled_graph_takes_no_more_nodes():
    x = meta(BF16, 8, 8)
    graph = epilogue("h100", x, x, "bf16")
    reference_of(graph)
    with pytest.raises(db.ArgumentError, match="takes no more nodes"):
        db.cudnn_matmul(graph, x, x, names=("c", "d"))
