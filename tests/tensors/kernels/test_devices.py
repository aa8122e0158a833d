"""The compute capability of a device."""

from unittest import mock

import pytest
import torch

from dtype_bridge.tensors.kernels.devices import capability_of


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    query = mock.Mock(return_value=(12, 3))
    monkeypatch.setattr(torch.cuda, "get_device_capability", query)
    capability_of.cache_clear()
    yield query
    capability_of.cache_clear()


def test_a_gpu_is_asked_once(asked):
    device = torch.device("cuda", 1)
    assert [capability_of(device), capability_of(device)] == [1230, 1230]
    asked.assert_called_once_with(device)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices_have_none(device):
    assert capability_of(torch.device(device)) == 0


def test_an_amd_gpu_has_none(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert capability_of(torch.device("cuda")) == 0
