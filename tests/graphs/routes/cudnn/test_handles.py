"""cuDNN's handles, with CUDA's own calls replaced."""

import contextlib
import threading
from collections import defaultdict

import cudnn
import pytest
import torch

import dtype_bridge as db
from dtype_bridge.graphs.routes.cudnn import handles


@pytest.fixture
def made(monkeypatch):
    """The device that was current as each handle was created."""
    current, devices = [0], []

    @contextlib.contextmanager
    def switched(device):
        current.append(device)
        yield
        current.pop()

    def create_handle():
        devices.append(current[-1])
        return len(devices)

    monkeypatch.setattr(handles, "_spare", defaultdict(list))
    monkeypatch.setattr(handles, "_leases", handles._Leases())
    monkeypatch.setattr(cudnn, "create_handle", create_handle)
    monkeypatch.setattr(cudnn, "set_stream", lambda handle, stream: None)
    monkeypatch.setattr(torch.cuda, "device", switched)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    return devices


def test_a_handle_is_made_on_its_own_device_whichever_is_current(made):
    assert [handles.handle_on(device) for device in (1, 0, 1)] == [1, 2, 1]
    assert made == [1, 0]


def test_threads_that_come_and_go_share_a_handle_but_not_with_one_that_lives(made):
    own, taken = handles.handle_on(0), []
    for _ in range(20):
        thread = threading.Thread(target=lambda: taken.append(handles.handle_on(0)))
        thread.start()
        thread.join()
    assert len(made) == 2 and own not in taken


def test_a_handle_is_set_to_the_current_stream_at_each_call(made, monkeypatch):
    streams, calls = iter([70, 80]), []
    monkeypatch.setattr(cudnn, "set_stream", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(handles, "current_raw_stream", lambda device: next(streams) + device)
    handles.handle_on(3), handles.handle_on(3)
    assert calls == [(1, 73), (1, 83)]


def test_no_handle_is_made_during_a_capture(made, monkeypatch):
    handle = handles.handle_on(0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert handles.handle_on(0) == handle
    with pytest.raises(db.UnsupportedGraphError, match="once, on this thread, before capturing"):
        handles.handle_on(1)
