"""Calls that are prepared to run on bare tensors."""

from unittest import mock

import pytest
import torch

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.runtime import eager
from dtype_bridge.graphs.runtime.leaf_calls import all_leaves, first_call, settings_key
from dtype_bridge.graphs.runtime.route import RunWithShortcut


def layer():
    return torch.randn(3, 32), db.quantize(torch.randn(5, 32), "nvfp4"), torch.randn(3, 5)


def test_leaves_are_each_present_operands_tensors_in_order():
    x, w, residual = layer()
    expected = x, w.data, w.scale, w.global_scale, residual
    leaves = all_leaves([x, None, w, residual])
    assert [leaf.data_ptr() for leaf in leaves] == [tensor.data_ptr() for tensor in expected]


def test_torchs_settings_count_on_a_gpu_alone():
    torch.backends.cuda.matmul.allow_tf32 = True
    assert settings_key(LINEAR, is_cuda=True) == (True, False)
    assert settings_key(LINEAR, is_cuda=False) is None


@pytest.mark.parametrize("is_autocast_on", [False, True])
def test_a_prepared_call_runs_on_other_leaves_in_full_precision(is_autocast_on):
    (x, w, residual), later = layer(), layer()
    call = call_of(db.linear, x, w, residual=residual, route="torch")
    with torch.autocast("cpu", enabled=is_autocast_on):
        run, first_results = first_call(call, all_leaves([x, w, residual]))
        later_results = run(all_leaves(later))
    torch.testing.assert_close(first_results, [x @ w.dequantize().mT + residual])
    torch.testing.assert_close(later_results, [later[0] @ later[1].dequantize().mT + later[2]])


@pytest.mark.parametrize(
    ("held_shape", "view"),
    [((8, 5), torch.t), ((8, 8), torch.t), ((40,), lambda held: held.view(5, 8))],
)
def test_a_leaf_that_is_held_transposed_or_flat_is_viewed_as_its_operand(held_shape, view):
    x, (held, other) = torch.randn(3, 8), torch.randn(2, *held_shape)
    run, _ = first_call(call_of(db.linear, x, view(held), route="torch"), [x, held])
    torch.testing.assert_close(run([x, other]), [x @ view(other).mT])


@pytest.mark.parametrize(("of_shortcut", "expected"), [(["short"], "short"), (None, "general")])
def test_a_kernels_shortcut_is_tried_first(of_shortcut, expected):
    x = torch.ones(3, 3)
    prepared = RunWithShortcut(lambda operands, out: ["general"], lambda leaves: of_shortcut)
    with mock.patch.object(eager, "first_run", return_value=(prepared, ["first"])):
        run, results = first_call(call_of(db.linear, x, x), [x, x])
    assert results == ["first"] and run([x, x]) == [expected]
