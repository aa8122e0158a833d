"""Names, refusals and JSON are read from cuDNN's text as it writes them."""

from types import SimpleNamespace
from unittest import mock

import pytest

from dtype_bridge._compat import cudnn


def test_a_kernels_name_gives_its_architecture_and_tile():
    plan = b"\x00cudnn_generated_fort_native_sm100_matmul_pointwise_knob_6_128x256x64_2x1x1\x00"
    assert cudnn.kernel_name_in(plan) == (100, (128, 256))
    assert cudnn.kernel_name_in(b"sm90_xmma_gemm_128x256x64") is None


def test_only_a_plan_of_the_backend_has_an_engine():
    assert [cudnn.engine_of(name) for name in ("eng12_k5=3", "eng0", "python_eng3")] == [
        12,
        0,
        None,
    ]


@pytest.mark.parametrize(
    ("text", "is_refusal", "is_compile_failure"),
    [
        ("status: CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH", True, False),
        ("CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED", True, True),
        ("No valid engine configs", True, False),
        ("CUDNN_STATUS_EXECUTION_FAILED", False, False),
    ],
)
def test_a_refusal_is_told_from_a_failure(text, is_refusal, is_compile_failure):
    assert cudnn.is_refusal(RuntimeError(text)) == is_refusal
    assert cudnn.is_compile_failure(RuntimeError(text)) == is_compile_failure


@pytest.mark.parametrize(
    ("is_for_backend", "description"), [(True, [1, 2, 3]), (False, ["'its own'"])]
)
def test_only_a_graph_for_the_backend_is_handed_to_it_and_described_by_its_json(
    is_for_backend, description
):
    graph = mock.Mock(
        _backend_lowerable=lambda: is_for_backend,
        inspect=lambda: "its own",
        _planning_done=is_for_backend,
    )
    graph.__repr__ = lambda self: '{"context": 3, "nodes": 2, "tensors": 1, "version": 4}'
    cudnn.hand_to_backend(graph)
    assert graph.key.called == cudnn.has_plans(graph) == is_for_backend
    assert cudnn.description_of(graph) == description


def test_inferring_dims_leaves_open_the_types_that_were_open():
    typed, untyped = SimpleNamespace(data_type="half"), SimpleNamespace(data_type=None, dim=())

    def infer_properties(context):
        untyped.data_type, untyped.dim = context, (3, 5)

    node = SimpleNamespace(outputs={"a": typed, "b": untyped}, infer_properties=infer_properties)
    assert cudnn.infer_dims(SimpleNamespace(nodes=[node], context="float"), untyped) == [3, 5]
    assert (typed.data_type, untyped.data_type) == ("half", None)
