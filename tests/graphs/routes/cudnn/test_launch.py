"""The launch of a plan, with CUDA's own calls replaced."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dtype_bridge.graphs.routes.cost import cost_of
from dtype_bridge.graphs.routes.cudnn import launch


@pytest.fixture
def cuda(monkeypatch):
    """Its current device is 1. A handle is named for its device, and for the current one."""
    state = SimpleNamespace(devices=[1], is_capturing=False)

    @contextlib.contextmanager
    def switched(device):
        state.devices.append(device)
        yield
        state.devices.pop()

    monkeypatch.setattr(torch.cuda, "device", switched)
    monkeypatch.setattr(launch, "current_cuda_device", lambda: state.devices[-1])
    monkeypatch.setattr(launch, "is_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(launch, "handle_on", lambda device: (device, state.devices[-1]))
    monkeypatch.setattr(launch, "_captured", {})
    return state


def workspace_on(device):
    return SimpleNamespace(get_device=lambda: device)


def test_a_workspace_has_the_plans_bytes():
    workspace = launch.workspace_for(SimpleNamespace(workspace=37), torch.device("meta"))
    assert workspace.nbytes == 37 and workspace.is_meta


def test_on_meta_tensors_a_launch_is_only_counted():
    plan = mock.Mock()
    assert (
        cost_of(lambda: launch.execute(plan, {}, torch.empty(0, device="meta"), {})).launches == 1
    )
    plan.execute.assert_not_called()


@pytest.mark.parametrize("device", [0, 1, 2])
def test_a_plan_runs_with_its_buffers_device_current(cuda, device):
    plan, workspace = mock.Mock(), workspace_on(device)
    launch.execute(plan, {1: "x"}, workspace, {"override_uids": [1]})
    plan.execute.assert_called_once_with(
        {1: "x"}, workspace, handle=(device, device), override_uids=[1]
    )
    assert cuda.devices == [1]


@pytest.mark.parametrize("is_capturing", [False, True])
def test_only_a_captured_plan_is_kept_alive(cuda, is_capturing):
    cuda.is_capturing = is_capturing
    plan = mock.Mock()
    launch.execute(plan, {}, workspace_on(1), {})
    assert list(launch._captured.values()) == ([plan] if is_capturing else [])
