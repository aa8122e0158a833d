import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dtype_bridge.plumbing.interrupts import uninterrupted


@pytest.fixture
def events():
    events = []
    before = signal.signal(signal.SIGINT, lambda *_: events.append("interrupt"))
    yield events
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_arrives_once_when_the_work_is_done(events):
    with uninterrupted():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        events.append("work")
    assert events == ["work", "interrupt"]


def test_the_handler_is_put_back_after_an_error(events):
    with pytest.raises(KeyError), uninterrupted():
        raise KeyError
    assert not events
    signal.raise_signal(signal.SIGINT)
    assert events == ["interrupt"]


def test_another_thread_just_works(events):
    def work():
        with uninterrupted():
            events.append("work")

    with ThreadPoolExecutor(1) as threads:
        threads.submit(work).result()
    assert events == ["work"]
