"""cuDNN's handles. Each is bound to the device that it was made on, and serves one thread."""

import threading
import weakref
from collections import defaultdict
from typing import Any

import torch

from dtype_bridge._compat.torch import current_raw_stream
from dtype_bridge.dtypes.errors import UnsupportedGraphError
from dtype_bridge.dtypes.libraries import require

# By device, the handles of threads that have ended. Cached graphs still refer to them, so they are
# used again and never destroyed.
_spare: defaultdict[int, list[Any]] = defaultdict(list)


class _Lease:
    """A thread's hold on a handle, which ends with the thread."""

    def __init__(self, device: int) -> None:
        """Takes a spare handle for the CUDA device of this index, or makes one.

        Making one during the capture of a CUDA graph raises UnsupportedGraphError.
        """
        cudnn = require("cudnn", "nvidia-cudnn-frontend")
        self.set_stream = cudnn.set_stream
        try:
            self.handle = _spare[device].pop()
        except IndexError:
            with torch.cuda.device(device):
                if torch.cuda.is_current_stream_capturing():
                    raise UnsupportedGraphError(
                        "Run this call once, on this thread, before capturing it."
                    ) from None
                self.handle = cudnn.create_handle()
        # When the thread ends, its lease is collected, and the handle becomes a spare.
        weakref.finalize(self, _spare[device].append, self.handle)


class _Leases(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, _Lease] = {}


_leases = _Leases()


def handle_on(device: int) -> Any:
    """Returns this thread's handle for a device, set to torch's current stream there."""
    lease = _leases.by_device.get(device)
    if lease is None:
        lease = _leases.by_device[device] = _Lease(device)
    lease.set_stream(lease.handle, current_raw_stream(device))
    return lease.handle
