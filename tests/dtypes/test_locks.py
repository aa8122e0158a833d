import os
import threading

import pytest

from dtype_bridge.dtypes.locks import ForkSafeLock


def is_free_in_another_thread(lock):
    def take():
        with lock:
            pass

    thread = threading.Thread(target=take, daemon=True)
    thread.start()
    thread.join(0.2)
    return not thread.is_alive()


def test_it_is_reentrant_and_excludes_other_threads():
    lock = ForkSafeLock()
    with lock, lock:
        assert not is_free_in_another_thread(lock)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_takes_a_lock_that_another_thread_held_and_keeps_its_own():
    others, own = ForkSafeLock(), ForkSafeLock()
    is_held, is_done = threading.Event(), threading.Event()

    def hold():
        with others:
            is_held.set()
            is_done.wait()

    threading.Thread(target=hold).start()
    is_held.wait()
    with own:
        child = os.fork()
        if not child:
            is_right = others._lock.acquire(timeout=5) and not is_free_in_another_thread(own)
            os._exit(0 if is_right else 1)
    is_done.set()
    assert os.waitpid(child, 0)[1] == 0
