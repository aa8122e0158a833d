"""Cards described well enough for cuDNN to plan and compile for them while they are absent."""

import json
from typing import Any, NamedTuple

from dtype_bridge.dtypes.errors import ArgumentError, suggest


class Gpu(NamedTuple):
    name: str
    card: int  # The compute capability as cuDNN counts it: 900 for 9.0.
    properties: str  # cuDNN's JSON.


# Written from the cards' specifications, not exported from real ones.
_COLUMNS = (
    "deviceVer", "multiProcessorCount", "maxSharedMemoryPerBlockOptin", "l2CacheSize",
    "totalGlobalMem", "maxThreadsPerSM", "maxCtasPerSM",
)  # fmt: skip
_CARDS = {
    "a100": (800, 108, 166912, 40 << 20, 85 * 10**9, 2048, 32),
    "l40s": (890, 142, 101376, 96 << 20, 48 * 10**9, 1536, 24),
    "h100": (900, 132, 232448, 50 << 20, 85 * 10**9, 2048, 32),
    "b200": (1000, 148, 232448, 132644864, 191 * 10**9, 2048, 32),
    "rtx5090": (1200, 170, 101376, 96 << 20, 33 * 10**9, 1536, 24),
}
_SHARED = {
    "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0,
    "supportCoopLaunch": 1, "smCountOrigin": 0, "warpSize": 32,
    "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
    "reservedSharedMemoryPerBlock": 1024, "maxThreadsPerBlock": 1024,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
}  # fmt: skip
_MAY_BE_ZERO = {key for key, value in _SHARED.items() if value == 0} | {"supportCoopLaunch"}
GPU_NAMES = tuple(_CARDS)


def _from_properties(properties: Any) -> Gpu:
    if not isinstance(properties, dict):
        raise ArgumentError(f"A GPU is one of {GPU_NAMES}, or cuDNN's JSON description of a card.")
    # cuDNN divides by some of these, and does not look first.
    for key in (*_COLUMNS, *_SHARED):
        value = properties.get(key)
        numbers = value if isinstance(value, list) else [value]
        if key not in _MAY_BE_ZERO and not all(type(n) is int and 0 < n < 2**48 for n in numbers):
            raise ArgumentError(f"The GPU's description needs a positive {key}, not {value!r}.")
    return Gpu(str(properties.get("deviceName")), properties["deviceVer"], json.dumps(properties))


def find_gpu(gpu: object) -> Gpu:
    """From a name, or from what `cudnn.create_device_properties(0).serialize()` gave on a card."""
    if isinstance(gpu, str) and "{" not in gpu:
        name = "".join(filter(str.isalnum, gpu.lower())).removeprefix("nvidia")
        if name not in _CARDS:
            raise ArgumentError(f"Unknown GPU {gpu!r}. {suggest(name, list(_CARDS))}")
        own = dict(zip(_COLUMNS, _CARDS[name], strict=True))
        return _from_properties(_SHARED | own | {"deviceName": name})
    try:
        text = bytes(gpu) if isinstance(gpu, list) else gpu
        properties = json.loads(text) if isinstance(text, str | bytes) else text
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"The GPU's description is not JSON: {error}") from error
    return _from_properties(properties)
