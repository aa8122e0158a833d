"""Plans that cuDNN builds and then computes wrongly, by its version and the GPU.

cuDNN's frontend bars some of these itself, but only for the GPU that is present.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

from dtype_bridge.graphs.gpus import Gpu


class Feature(enum.Enum):
    """What a graph must have for a fault to apply."""

    FP8_ATTENTION = enum.auto()  # MXFP8 too.
    WIDE_VALUE_HEADS = enum.auto()  # Heads of up to 128 in q and k, and of more in v.
    FP8_EXPERTS = enum.auto()


class KnownFault(NamedTuple):
    feature: Feature
    generation: int  # The major compute capability.
    versions: range  # As cuDNN counts them: 92400 is 9.24.0.
    plans: str  # A pattern that their names match.


KNOWN_FAULTS = [
    # Knob 38 is STREAM_K. The parts of its split sums miss their scales.
    KnownFault(Feature.FP8_ATTENTION, 10, range(92400, 92600), r"_k38=1(_|$)"),
    # These two engines read k in place of v.
    KnownFault(Feature.WIDE_VALUE_HEADS, 10, range(92301, 92900), r"^eng1[08](_|$)"),
    # Only the first expert is computed.
    KnownFault(Feature.FP8_EXPERTS, 12, range(91800, 92100), r"^"),
]


def has_fp8_kernels_that_upcast(gpu: Gpu) -> bool:
    """On these GPUs, an older one's kernel takes FP8 and quietly multiplies it as float16."""
    return gpu.generation in (9, 10)


def attention_features(is_fp8: bool, key_size: int, value_size: int) -> frozenset[Feature]:
    applies = {
        Feature.FP8_ATTENTION: is_fp8,
        Feature.WIDE_VALUE_HEADS: key_size <= 128 < value_size,
    }
    return frozenset(feature for feature in applies if applies[feature])


def wrong_plans(features: Collection[Feature], capability: int, version: int) -> tuple[str, ...]:
    """Returns patterns for the names of the plans that must not run such a graph."""
    return tuple(
        fault.plans
        for fault in KNOWN_FAULTS
        if fault.feature in features
        and fault.generation == capability // 100
        and version in fault.versions
    )
