"""Loading cuDNN, and handing it a description."""

from unittest import mock

import cudnn
import described
import pytest
import torch

import dtype_bridge as db
from dtype_bridge.graphs.custom.reference.graph import read_graph
from dtype_bridge.graphs.gpus import Gpu, Settings, Target
from dtype_bridge.graphs.routes.cudnn import library
from dtype_bridge.graphs.routes.cudnn.description import (
    Description,
    EnumMember,
    GraphOutput,
    Port,
    dense_port,
)
from dtype_bridge.graphs.routes.cudnn.staging import constant
from dtype_bridge.graphs.runtime.route import Upcast

FLOAT, HALF = cudnn.data_type.FLOAT, cudnn.data_type.HALF


@pytest.mark.parametrize("error", [RuntimeError, OSError])
@pytest.mark.parametrize("function", [library.frontend, library.require_compiler])
def test_a_frontend_with_no_libcudnn_says_where_to_get_it(monkeypatch, function, error):
    monkeypatch.setattr(cudnn, "backend_version", mock.Mock(side_effect=error))
    with pytest.raises(db.MissingLibraryError, match="does not load.*pip install nvidia-cudnn"):
        function()


def test_compiling_needs_the_driver_and_says_where_to_get_it():
    library.frontend()
    with mock.patch("ctypes.CDLL") as load:
        library.require_compiler()
        load.assert_called_with("libcuda.so.1")
        load.side_effect = OSError
        with pytest.raises(db.MissingLibraryError, match="libcuda.so.1.*make driver"):
            library.require_compiler()


@pytest.mark.parametrize(("gpu", "architecture"), [("l40s", 89), ("b200", 100)])
def test_a_described_gpu_gives_a_graph_its_properties_and_sums_are_float32(gpu, architecture):
    with mock.patch.object(cudnn, "pygraph", dict):
        options = library.blank_graph(described.target(gpu), compute_data_type=HALF)
    assert options.pop("device_property") is not None
    assert options == {
        "sm_version": architecture,
        "intermediate_data_type": FLOAT,
        "compute_data_type": HALF,
    }


def test_a_gpu_that_is_present_gives_a_graph_its_handle(monkeypatch):
    monkeypatch.setattr(cudnn, "pygraph", dict)
    monkeypatch.setattr(library, "handle_on", "handle {}".format)
    target = Target(Gpu("present", 900, 132, 1), torch.device("cuda", 3), Settings(False, False))
    assert library.blank_graph(target) == {
        "handle": "handle 3",
        "intermediate_data_type": FLOAT,
        "compute_data_type": FLOAT,
    }


def test_plans_come_from_the_heuristics_and_then_the_fallbacks():
    graph = mock.Mock()
    assert library.planned(graph) is graph
    graph.create_execution_plans.assert_called_once_with(
        [cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK]
    )


@pytest.fixture
def description():
    """The largest magnitude of a + b + c, and that sum."""
    graph = Description("sum", Upcast.NONE, "")
    for name in "abc":
        graph.input(dense_port(name, "float16", (1, 128, 4), swizzled=name == "b"), constant(0))
    total = graph.node("add", graph.node("add", "a", "b"), "c")
    amax_port = dense_port("amax", "float32", (1, 1, 1))
    (amax,) = graph.call(
        "reduction", [total], [amax_port], mode=EnumMember("reduction_mode", "AMAX")
    )
    port = Port("out", "float16", (1, 128, 4), (512, 1, 128), swizzled=True)
    graph.outputs = [
        GraphOutput(port, graph.node("identity", total), (128, 4), torch.float16),
        GraphOutput(amax_port, amax, (), torch.float32),
    ]
    return graph


def test_inputs_and_outputs_are_numbered_from_one_and_laid_out_as_their_ports(description):
    graph = read_graph(library.to_pygraph(description, described.target("h100")))
    real = sorted([*graph.inputs, *graph.outputs], key=lambda tensor: tensor.uid)
    assert [
        (each.uid, each.name, each.dims, each.strides, bool(each.reordering)) for each in real
    ] == [
        (1, "a", (1, 128, 4), (512, 4, 1), False),
        (2, "b", (1, 128, 4), (512, 4, 1), True),
        (3, "c", (1, 128, 4), (512, 4, 1), False),
        (4, "out", (1, 128, 4), (512, 1, 128), True),
        (5, "amax", (1, 1, 1), (1, 1, 1), False),
    ]


@pytest.mark.parametrize("options", [{}, {"overrides": True}])
def test_shapes_can_be_overridden_only_on_request(description, options):
    with mock.patch.object(cudnn, "pygraph") as pygraph:
        library.to_pygraph(description, described.target("b200"), **options)
    assert pygraph.call_args.kwargs.get("is_override_shape_enabled") == options.get("overrides")
    pygraph().validate.assert_called_once()


def test_a_second_call_adds_only_what_is_new_and_may_leave_the_uids_to_cudnn():
    graph, values = mock.Mock(), {}
    description = Description("growing", Upcast.NONE, "")
    for name in "ab":
        description.node("relu", description.scalar(name, None, rank=1))
        library.add_to(graph, description, values, numbered=False)
    assert [(call.kwargs["name"], call.kwargs["uid"]) for call in graph.tensor.call_args_list] == [
        ("a", -1),
        ("b", -1),
    ]
    assert graph.relu.call_count == 2 and list(values) == ["a", "%0", "b", "%1"]
    graph.relu().set_dim.assert_not_called()


def test_a_node_takes_inputs_by_keyword_and_may_leave_a_result_out():
    graph, values = mock.Mock(), {"q": "the query", "s": "the sink"}
    graph.sdpa.return_value = [mock.Mock(), None]
    description = Description("attention", Upcast.NONE, "")
    description.call("sdpa", ["q"], [Port("", "float16")] * 2, {"sink": "s"}, scale=0.5)
    library.add_to(graph, description, values)
    graph.sdpa.assert_called_once_with(
        "the query", sink="the sink", scale=0.5, compute_data_type=FLOAT
    )
    graph.sdpa.return_value[0].set_data_type.assert_called_once_with(HALF)
    assert values["%0.1"] is None
