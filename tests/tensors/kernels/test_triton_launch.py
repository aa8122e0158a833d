"""Running a launch, and compiling it for a GPU that is not here."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import dtype_bridge as db
from dtype_bridge.tensors.kernels import triton_launch
from dtype_bridge.tensors.kernels.triton_launch import Launch


def test_a_launch_runs_on_the_device_of_its_first_argument(monkeypatch):
    on_device, kernel = mock.MagicMock(), mock.Mock(return_value="compiled")
    monkeypatch.setattr(torch.cuda, "device", on_device)
    tensor = SimpleNamespace(get_device=lambda: 3)
    assert Launch({(5, 7): kernel}, (5, 7), (tensor, 9), {"num_warps": 8}).run() == "compiled"
    on_device.assert_called_once_with(3)
    kernel.assert_called_once_with(tensor, 9, num_warps=8)


def test_compiling_hands_over_the_arguments_and_the_options(monkeypatch):
    monkeypatch.setattr(triton_launch, "compile_for", lambda *given: given)
    launch = Launch("kernel", (5,), (3, 9), {"num_warps": 8})
    assert launch.compile_for(900) == ("kernel", (3, 9), {"num_warps": 8}, 900)


def test_a_compilers_error_names_the_kernel_and_the_cause(monkeypatch):
    monkeypatch.setattr(triton_launch, "compile_for", mock.Mock(side_effect=TypeError("no FP4")))
    with pytest.raises(db.UnsupportedGraphError, match="compile `product`: TypeError: no FP4."):
        Launch(SimpleNamespace(__name__="product"), (1,), (), {}).compile_for(900)
