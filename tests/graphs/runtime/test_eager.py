"""Calls on plain tensors, and the key that finds their prepared kernel."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from cases import exact, meta
from operator_calls import blank, refusal

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.epilogue import NO_EPILOGUE
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.runtime import eager
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.selection import Policy

X = torch.arange(64.0).view(8, 8) % 5


def run(x, w=X, bias=None, route=None, strict=False):
    return eager.run(LINEAR, NO_EPILOGUE, (x, w, bias, None, None), route, strict)


def shifted(tensor, count):
    """The same values, so many elements into their memory."""
    memory = tensor.new_empty(count + tensor.numel())
    return memory[count:].view(tensor.shape).copy_(tensor)


def searches_for(inputs):
    """Whether each of these inputs, in turn, misses the cache."""
    missed = []
    for x in inputs:
        with mock.patch.object(eager, "first_run", wraps=eager.first_run) as spy:
            (y,) = run(x)
        torch.testing.assert_close(y, exact(x).float() @ X.mT)
        missed.append(spy.called)
    return missed


def test_tensors_are_told_apart_by_shape_strides_and_alignment(empty_cache):
    inputs = [X, X + 1, shifted(X, 4), shifted(X, 1), shifted(X, 2), X.mT, X[:3]]
    assert searches_for(inputs) == [True, False, False, True, False, True, True]
    assert (len(CACHE.calls[False]), len(CACHE.calls[True])) == (4, 0)
    with refusal("Call resolve_neg()"):
        run(X._neg_view())


@pytest.mark.parametrize(
    ("scheme", "field"),
    [("fp8", "data"), ("mxfp8", "scale"), ("nvfp4", "global_scale"), ("uint8", "zero_point")],
)
def test_each_tensor_of_a_quantized_operand_counts(scheme, field, empty_cache):
    q = db.quantize(X, scheme)
    moved = [q._with(**{field: shifted(getattr(q, field), count)}) for count in (16, 48, 1, 2, 3)]
    assert searches_for([q, *moved]) == [True, False, False, True, False, False]


def test_schemes_routes_and_strictness_are_told_apart(empty_cache):
    assert searches_for([db.quantize(X, "fp8"), db.quantize(X, "e5m2")]) == [True, True]
    run(X), run(X, route="torch"), run(X, strict=True), run(X, bias=X[0])
    assert len(CACHE.calls[False]) == 6


def test_what_a_tracer_or_autograd_must_see_is_declined():
    leaf, q = X.clone().requires_grad_(), db.quantize(X, "fp8")
    subclass = X.as_subclass(type("Other", (torch.Tensor,), {}))
    of_subclass = q._with(data=q.data.as_subclass(type(subclass)))
    quantized = db.quantize(leaf, "fp8"), meta("fp8", 8, 8), of_subclass
    for x in None, [1], leaf, X.to("meta"), subclass, X.to_sparse(), *quantized:
        assert run(x) is None
    with torch.no_grad():
        assert torch.equal(run(torch.nn.Parameter(X))[0], X @ X.mT)
    assert len(run(q[:3])) == 1


def test_on_a_gpu_torchs_settings_are_part_of_the_key(empty_cache):
    class OnGpu(torch.Tensor):
        device = torch.device("cuda", 0)

    x, first_run = X.as_subclass(OnGpu), mock.Mock(return_value=(mock.Mock(), "results"))
    with mock.patch.multiple(eager, PLAIN_TENSORS=(OnGpu,), first_run=first_run):
        for allows_tf32 in False, True, False:
            torch.backends.cuda.matmul.allow_tf32 = allows_tf32
            run(x, x)
    assert first_run.call_count == len(CACHE.calls[True]) == 2


def test_values_are_checked_at_the_first_call_and_at_later_ones(empty_cache):
    for _ in range(2):
        with refusal("offsets must rise"):
            db.grouped_linear(X, X[None], torch.tensor([9]))
        assert torch.equal(db.grouped_linear(X, X[None], torch.tensor([8])), X @ X.mT)
    assert torch.equal(db.grouped_linear(X, X[None], torch.tensor([8])), X @ X.mT)


def test_the_kernel_runs_bare_if_there_are_no_values_to_check_or_they_are_on_another_device():
    def prepared_for(call):
        with mock.patch.object(eager, "Search") as search:
            search.return_value.first_run.return_value = "prepared", "results"
            return eager.first_run(*call[:3], Policy(), None)

    on_meta = call_of(db.grouped_linear, blank(8, 8), blank(1, 8, 8), blank(1, dtype=torch.int32))
    for call in call_of(db.linear, X, X), on_meta:
        assert prepared_for(call) == ("prepared", "results")


@pytest.mark.parametrize("scheme", ["fp8_group", "int4_group", "mxfp4"])
def test_the_cache_tells_apart_weights_that_differ_only_in_their_scales_strides(
    scheme, empty_cache
):
    x, w = torch.randn(2, 256), db.quantize(torch.randn(8, 256), scheme)
    by_columns = db.QuantizedTensor(w.data, w.scale.mT.contiguous().mT, scheme)
    assert by_columns.scale.stride() != w.scale.stride()
    for weight in w, by_columns:
        torch.testing.assert_close(db.linear(x, weight), x @ w.dequantize().mT)


@pytest.mark.slow
def test_a_call_keeps_no_operand_alive():
    w = db.quantize(torch.ones(8, 32), "nvfp4")
    db.linear(torch.ones(32), w)
    kept, w = weakref.ref(w.data), None
    gc.collect()
    assert kept() is None


def test_autocast_does_not_lower_the_precision_of_the_sums():
    x = torch.randn(8, 64)
    with torch.autocast("cpu"):
        y = db.linear(x, x)
    assert torch.equal(y, x @ x.mT)
