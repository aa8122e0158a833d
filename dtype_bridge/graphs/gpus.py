"""The table of GPUs: what each can do, and enough of a description to compile for an absent one."""

import enum
import functools
import json
import re
from typing import Any, NamedTuple

import torch

from dtype_bridge._compat import torch as compat
from dtype_bridge.dtypes.errors import ArgumentError, suggest


class Ability(enum.Enum):
    """What a GPU's tensor cores multiply, and which kernels its libraries have for it."""

    BFLOAT16 = enum.auto()
    INT8 = enum.auto()
    FP8 = enum.auto()
    FP8_BLOCKS = enum.auto()  # cuBLASLt's float32 scales for blocks of 128.
    BLOCK_SCALED = enum.auto()  # MXFP8, MXFP4 and NVFP4.
    ASYNC_MMA = enum.auto()  # wgmma or tcgen05, where older and smaller GPUs have mma.sync.
    SHAPE_OVERRIDES = enum.auto()  # cuDNN's kernels take the number of rows at each call.
    ATTENTION = enum.auto()
    FP8_ATTENTION = enum.auto()
    FP8_ATTENTION_BOTTOM_RIGHT = enum.auto()
    FP8_ATTENTION_16_BIT_OUTPUT = enum.auto()
    MXFP8_ATTENTION = enum.auto()
    TORCH_MXFP4 = enum.auto()
    TORCH_EXPERTS = enum.auto()  # Elsewhere torch loops over the experts, and waits to do so.
    TORCH_FP8_EXPERTS = enum.auto()
    TORCH_BLOCK_SCALED_EXPERTS = enum.auto()


# Compute capability, as cuDNN counts it -> the abilities of GPUs from there up to the next row.
_ABILITIES = {
    0: "SHAPE_OVERRIDES",
    750: "INT8 SHAPE_OVERRIDES",
    800: "BFLOAT16 INT8 SHAPE_OVERRIDES ATTENTION",
    890: "BFLOAT16 INT8 FP8 SHAPE_OVERRIDES ATTENTION",
    900: "BFLOAT16 INT8 FP8 FP8_BLOCKS ASYNC_MMA ATTENTION FP8_ATTENTION "
    "TORCH_EXPERTS TORCH_FP8_EXPERTS",
    1000: "BFLOAT16 INT8 FP8 BLOCK_SCALED ASYNC_MMA SHAPE_OVERRIDES ATTENTION FP8_ATTENTION "
    "FP8_ATTENTION_BOTTOM_RIGHT FP8_ATTENTION_16_BIT_OUTPUT MXFP8_ATTENTION "
    "TORCH_MXFP4 TORCH_EXPERTS TORCH_BLOCK_SCALED_EXPERTS",
    1100: "BFLOAT16 INT8 FP8 BLOCK_SCALED SHAPE_OVERRIDES",
    1200: "BFLOAT16 INT8 FP8 BLOCK_SCALED SHAPE_OVERRIDES ATTENTION FP8_ATTENTION "
    "FP8_ATTENTION_BOTTOM_RIGHT",
    1300: "BFLOAT16 INT8 FP8 BLOCK_SCALED SHAPE_OVERRIDES",
}


@functools.cache
def _abilities_at(capability: int) -> frozenset[Ability]:
    """Returns what a GPU of this compute capability can do: 860 takes the table's row for 800."""
    row = max(least for least in _ABILITIES if least <= capability)
    return frozenset(Ability[name] for name in _ABILITIES[row].split())


class Gpu(NamedTuple):
    """An NVIDIA GPU, which is either present in this machine or only described."""

    name: str
    capability: int  # The compute capability as cuDNN counts it: 900 for 9.0.
    processors: int
    shared_memory: int  # The most that one block may ask for.
    properties: str | None = None  # cuDNN's JSON. A GPU that is present needs none.

    @property
    def generation(self) -> int:
        """The major number of the compute capability: 9 for the H100."""
        return self.capability // 100

    @property
    def key(self) -> tuple[int, int, int]:
        """What a kernel is built for. cuDNN checks the other limits when it loads one."""
        return self.capability, self.processors, self.shared_memory

    def has(self, ability: Ability) -> bool:
        return ability in _abilities_at(self.capability)


# Written from the vendor's specifications, not exported from real GPUs.
_COLUMNS = (
    "deviceVer", "multiProcessorCount", "maxSharedMemoryPerBlockOptin", "l2CacheSize",
    "totalGlobalMem", "maxThreadsPerSM", "maxCtasPerSM", "memoryBusWidth",
)  # fmt: skip
_GPUS = {
    "a100": (800, 108, 166912, 40 << 20, 85 * 10**9, 2048, 32, 5120),
    "l40s": (890, 142, 101376, 96 << 20, 48 * 10**9, 1536, 24, 384),
    "h100": (900, 132, 232448, 50 << 20, 85 * 10**9, 2048, 32, 5120),
    "b200": (1000, 148, 232448, 132644864, 191 * 10**9, 2048, 32, 7680),
    "rtx5090": (1200, 170, 101376, 96 << 20, 33 * 10**9, 1536, 24, 512),
    "a10": (860, 72, 101376, 6 << 20, 24 * 10**9, 1536, 16, 384),
    "h200": (900, 132, 232448, 50 << 20, 150 * 10**9, 2048, 32, 6144),
    "gb200": (1000, 152, 232448, 132644864, 198 * 10**9, 2048, 32, 7680),
}
_COMMON_PROPERTIES = {
    "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0,
    "supportCoopLaunch": 1, "smCountOrigin": 0, "warpSize": 32,
    "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
    "reservedSharedMemoryPerBlock": 1024, "maxThreadsPerBlock": 1024,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
}  # fmt: skip
_PROPERTY_LIMIT = 2**48  # Far above any real property, even the memory in bytes.
_LONGEST_NAME = 200  # Characters of a user's name for a GPU that are looked at.
_MAY_BE_ZERO = "cudaDeviceId", "pciDeviceId", "isTccDriver", "smCountOrigin", "supportCoopLaunch"
# An architecture's name, such as sm90, stands for its first GPU above.
_ARCHITECTURES = {
    f"sm{capability // 10}": name for name, (capability, *_) in reversed(_GPUS.items())
}
_VENDOR_WORDS = re.compile(r"^(nvidia)?(geforce)?|(sxm\d?)?(\d\dgb)?(hbm3e?)?$")
GPU_NAMES = tuple(_GPUS)
USUAL_GPUS = GPU_NAMES[:5]  # One of each kind of tensor core.


def _check_property(key: str, value: object) -> None:
    """Raises ArgumentError unless a numeric property of a GPU is an integer in range.

    A property that has an entry for each axis, as "maxGridSize" does, may be a list of them. cuDNN
    divides by some properties without checking for zero.
    """
    least = 0 if key in _MAY_BE_ZERO else 1
    may_be_list = isinstance(_COMMON_PROPERTIES.get(key), list)
    numbers = value if may_be_list and isinstance(value, list) else [value]
    for number in numbers:
        if not isinstance(number, int) or not least <= number < _PROPERTY_LIMIT:
            raise ArgumentError(f"The GPU's description needs a {key} from {least}, not {value!r}.")


def _from_properties(exported: object) -> Gpu:
    """Checks cuDNN's description of a GPU, parsed from JSON, and returns that GPU.

    Raises ArgumentError unless it is a dict in which each numeric property is an integer in range.
    """
    if not isinstance(exported, dict):
        raise ArgumentError(f"A GPU is one of {GPU_NAMES}, or cuDNN's JSON description of one.")
    # cuDNN 9.29 needs the bus width, which earlier versions do not export. The H100's stands in.
    properties = {"deviceName": "a GPU", "memoryBusWidth": 5120} | exported
    # Both are required: the properties that differ among our table's GPUs, and those they share.
    for key in (*_COLUMNS, *_COMMON_PROPERTIES):
        _check_property(key, properties.get(key))
    return Gpu(
        name=str(properties["deviceName"]),
        capability=exported["deviceVer"],
        processors=exported["multiProcessorCount"],
        shared_memory=exported["maxSharedMemoryPerBlockOptin"],
        properties=json.dumps(properties),
    )


def _gpu_named(given: str) -> Gpu:
    """Returns the GPU of the table that has this name or architecture, however it is spelled.

    "NVIDIA H100 80GB HBM3", "h100" and "sm_90a" all give the H100. Raises ArgumentError if the
    table has no such GPU.
    """
    letters_and_digits = "".join(filter(str.isalnum, given[:_LONGEST_NAME].lower()))
    architecture = letters_and_digits.rstrip("af")  # As in sm90a and sm100f.
    model = _VENDOR_WORDS.sub("", letters_and_digits)  # "nvidiah10080gbhbm3" becomes "h100".
    name = _ARCHITECTURES.get(architecture) or model
    if name not in _GPUS:
        raise ArgumentError(f"Unknown GPU {given!r}. {suggest(name, [*_GPUS, *_ARCHITECTURES])}")
    own_properties = dict(zip(_COLUMNS, _GPUS[name], strict=True))
    return _from_properties(_COMMON_PROPERTIES | own_properties | {"deviceName": name})


def find_gpu(gpu: object) -> Gpu:
    """Returns the GPU for a name, or for `cudnn.create_device_properties(0).serialize()`.

    That description is JSON: a string, bytes, a list of byte values, or an already parsed dict.
    Raises ArgumentError for an unknown name or a malformed description.
    """
    if isinstance(gpu, str) and "{" not in gpu:  # A name, since JSON would have a brace.
        return _gpu_named(gpu)
    try:
        text = bytes(gpu) if isinstance(gpu, list) else gpu
        properties = json.loads(text) if isinstance(text, str | bytes) else text
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"The GPU's description is not JSON: {error}") from error
    return _from_properties(properties)


@functools.cache
def gpu_at(index: int) -> Gpu:
    """Returns the GPU that is this CUDA device."""
    properties: Any = torch.cuda.get_device_properties(index)  # torch's stubs lack a field.
    return Gpu(
        name=properties.name,
        capability=100 * properties.major + 10 * properties.minor,
        processors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
    )


def is_gpu_present() -> bool:
    """Returns whether torch can use an NVIDIA GPU. Under ROCm, torch calls AMD's "cuda" too."""
    return torch.cuda.is_available() and not torch.version.hip


class Settings(NamedTuple):
    """torch's switches that a kernel depends on."""

    tf32: bool
    deterministic: bool


def current_settings(tf32_switch: tuple[str, str]) -> tuple[bool, bool]:
    """Returns (tf32, deterministic) as a plain tuple, which is faster to make than Settings.

    `tf32_switch` is the backend and the operation of one of torch's float32 precision settings,
    such as ("cuda", "matmul").
    """
    deterministic = compat.are_algorithms_deterministic()
    _, operation = tf32_switch
    if operation == "conv":  # `torch.backends.cudnn.deterministic` applies to convolutions too.
        deterministic = deterministic or compat.is_cudnn_deterministic()
    allows_tf32 = compat.float32_precision(*tf32_switch) == "tf32"
    return allows_tf32, deterministic


class Target(NamedTuple):
    """Where a problem is to run."""

    gpu: Gpu | None  # None for every device that is not an NVIDIA GPU.
    device: torch.device | None  # None for a GPU that is only described.
    settings: Settings

    @property
    def is_real_gpu(self) -> bool:
        """Whether it is a GPU that is present. Only a described one has `properties`."""
        return self.gpu is not None and self.gpu.properties is None

    @property
    def nvidia_gpu(self) -> Gpu:
        """The GPU, for code that runs on NVIDIA's alone."""
        assert self.gpu is not None
        return self.gpu


def target_for_device(device: torch.device, tf32_switch: tuple[str, str]) -> Target:
    """Returns the target for operands on this device, under torch's current settings."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    gpu = gpu_at(device.index) if is_nvidia else None
    return Target(gpu, device, Settings(*current_settings(tf32_switch)))


def target_for(gpu: object, tf32_switch: tuple[str, str]) -> Target:
    """Returns the target for a user's `gpu`: a name, a description, or None for the current one.

    A named or described GPU need not be present, so its target has no device. `tf32_switch` names
    the torch setting that says whether TF32 is allowed, such as ("cuda", "matmul").
    """
    if gpu is not None:
        return Target(find_gpu(gpu), None, Settings(*current_settings(tf32_switch)))
    if not is_gpu_present():
        raise ArgumentError('There is no CUDA device here. Name a GPU, such as "h100".')
    return target_for_device(torch.device("cuda", torch.cuda.current_device()), tf32_switch)
