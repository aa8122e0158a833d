"""Cards described well enough for cuDNN to plan and compile for them while they are absent."""

import functools
import json
import re
from typing import Any, NamedTuple

import torch

from dtype_bridge.dtypes.errors import ArgumentError, suggest


class Card(NamedTuple):
    name: str
    version: int  # The compute capability as cuDNN counts it: 900 for 9.0.
    processors: int
    shared_memory: int  # The most that one block may ask for.
    properties: str | None = None  # cuDNN's JSON. A card that is here needs none.

    @property
    def key(self) -> tuple[int, int, int]:
        """What a kernel is built for. cuDNN checks the other limits when it loads one."""
        return self.version, self.processors, self.shared_memory


# Written from the cards' specifications, not exported from real ones.
_COLUMNS = (
    "deviceVer", "multiProcessorCount", "maxSharedMemoryPerBlockOptin", "l2CacheSize",
    "totalGlobalMem", "maxThreadsPerSM", "maxCtasPerSM", "memoryBusWidth",
)  # fmt: skip
_CARDS = {
    "a100": (800, 108, 166912, 40 << 20, 85 * 10**9, 2048, 32, 5120),
    "l40s": (890, 142, 101376, 96 << 20, 48 * 10**9, 1536, 24, 384),
    "h100": (900, 132, 232448, 50 << 20, 85 * 10**9, 2048, 32, 5120),
    "b200": (1000, 148, 232448, 132644864, 191 * 10**9, 2048, 32, 7680),
    "rtx5090": (1200, 170, 101376, 96 << 20, 33 * 10**9, 1536, 24, 512),
    "a10": (860, 72, 101376, 6 << 20, 24 * 10**9, 1536, 16, 384),
    "h200": (900, 132, 232448, 50 << 20, 150 * 10**9, 2048, 32, 6144),
    "gb200": (1000, 152, 232448, 132644864, 198 * 10**9, 2048, 32, 7680),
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
# An architecture's name, such as sm90, stands for its first card above.
_ARCHITECTURES = {f"sm{row[0] // 10}": name for name, row in reversed(_CARDS.items())}
_PRODUCT_NAME = re.compile(r"(?:nvidia)?(?:geforce)?(.*?)(?:sxm\d?)?(?:\d\dgb)?(?:hbm3e?)?")
USUAL_CARDS = tuple(_CARDS)[:5]  # One of each kind of tensor core.


def _from_properties(properties: Any) -> Card:
    if not isinstance(properties, dict):
        raise ArgumentError(
            f"A GPU is one of {tuple(_CARDS)}, or cuDNN's JSON description of a card."
        )
    # cuDNN 9.29 needs the bus width, which earlier versions do not export.
    properties = {"deviceName": "a card", "memoryBusWidth": 5120} | properties
    # cuDNN divides by some of these, and does not look first.
    for key in (*_COLUMNS, *_SHARED):
        value, least = properties.get(key), int(key not in _MAY_BE_ZERO)
        numbers = value if isinstance(value, list) else [value]
        if not all(isinstance(n, int) and least <= n < 2**48 for n in numbers):
            raise ArgumentError(f"The GPU's description needs a {key} from {least}, not {value!r}.")
    facts = [properties[key] for key in _COLUMNS[:3]]
    return Card(str(properties["deviceName"]), *facts, json.dumps(properties))  # type: ignore[call-arg]


def find_card(gpu: object) -> Card:
    """From a name, or from what `cudnn.create_device_properties(0).serialize()` gave on a card."""
    if isinstance(gpu, str) and "{" not in gpu:
        letters = "".join(filter(str.isalnum, gpu[:200].lower()))
        name = _ARCHITECTURES.get(letters.rstrip("af")) or _PRODUCT_NAME.fullmatch(letters)[1]  # type: ignore[index]
        if name not in _CARDS:
            raise ArgumentError(f"Unknown GPU {gpu!r}. {suggest(name, [*_CARDS, *_ARCHITECTURES])}")
        row = dict(zip(_COLUMNS, _CARDS[name], strict=True))
        return _from_properties(_SHARED | row | {"deviceName": name})
    try:
        text = bytes(gpu) if isinstance(gpu, list) else gpu
        properties = json.loads(text) if isinstance(text, str | bytes) else text
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"The GPU's description is not JSON: {error}") from error
    return _from_properties(properties)


@functools.cache
def card_at(index: int) -> Card:
    found: Any = torch.cuda.get_device_properties(index)
    version = 100 * found.major + 10 * found.minor
    return Card(
        found.name, version, found.multi_processor_count, found.shared_memory_per_block_optin
    )


class Settings(NamedTuple):
    """torch's switches that a kernel depends on."""

    tf32: bool
    deterministic: bool


def current_settings(backend: tuple[str, str]) -> tuple[bool, bool]:
    """The fields of Settings. torch's public getters take several times as long as these."""
    deterministic = torch._C._get_deterministic_algorithms()
    if backend[1] == "conv":
        deterministic = deterministic or torch._C._get_cudnn_deterministic()
    return torch._C._get_fp32_precision_getter(*backend) == "tf32", deterministic


class Target(NamedTuple):
    """Where a problem is to run."""

    card: Card | None  # None for every device that is not an NVIDIA card.
    device: torch.device | None  # None for a card that is only described.
    settings: Settings

    @property
    def is_real_card(self) -> bool:
        return self.card is not None and self.card.properties is None


def target_on(device: torch.device, backend: tuple[str, str]) -> Target:
    card = card_at(device.index) if device.type == "cuda" and not torch.version.hip else None
    return Target(card, device, Settings(*current_settings(backend)))


def target_for(gpu: object, backend: tuple[str, str]) -> Target:
    """From a user's `gpu`: a name, an exported description, or None for the current CUDA device."""
    if gpu is not None:
        return Target(find_card(gpu), None, Settings(*current_settings(backend)))
    if not torch.cuda.is_available() or torch.version.hip:
        raise ArgumentError('There is no CUDA device here. Name a card, such as "h100".')
    return target_on(torch.device("cuda", torch.cuda.current_device()), backend)
