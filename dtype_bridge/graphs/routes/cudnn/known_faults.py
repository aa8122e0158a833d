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
    UNPADDED_FP8_QUERY = enum.auto()  # One query, and no lengths.
    PAGED_FP8_QUERY = enum.auto()
    # The rest are of attention in 16 bits.
    ONE_QUERY = enum.auto()
    PAGED_QUERY = enum.auto()
    DENSE_QUERY_ON_RAGGED_KEYS = enum.auto()
    EMPTY_SEQUENCES = enum.auto()  # It has lengths, and one may be 0.
    RAGGED_QUERIES = enum.auto()
    WIDE_RAGGED_BACKWARD = enum.auto()  # Heads of 193 to 256 in q and k, and of 65 to 128 in v.
    FLOAT32_BIAS = enum.auto()


class AttentionTraits(NamedTuple):
    """What decides an attention's features."""

    is_fp8: bool
    queries: int
    key_size: int
    value_size: int
    has_lengths: bool = False
    may_be_empty: bool = False
    is_paged: bool = False
    has_ragged_queries: bool = False
    has_ragged_keys: bool = False
    has_float32_bias: bool = False
    is_backward: bool = False


class KnownFault(NamedTuple):
    feature: Feature
    generation: int  # The major compute capability.
    versions: range  # As cuDNN counts them: 92400 is 9.24.0.
    plans: str  # A pattern that their names match.


_UNFIXED = 10**6  # Later than any version.
# torch 2.14 refuses these versions, of which 9.24.1 is right.
_ONE_QUERY_FAULTS = [
    KnownFault(Feature.ONE_QUERY, generation, versions, r"^")
    for generation in (10, 11)
    for versions in (range(91900, 92401), range(92402, 92501))
]
KNOWN_FAULTS = [
    *_ONE_QUERY_FAULTS,
    # It writes nothing for a sequence with no keys.
    KnownFault(Feature.EMPTY_SEQUENCES, 9, range(92500), r"^eng9(_|$)"),
    # A row whose scores are all far below zero gives zeros.
    KnownFault(Feature.UNPADDED_FP8_QUERY, 10, range(92501), r"^"),
    # A bfloat16 output is wrong.
    KnownFault(Feature.PAGED_FP8_QUERY, 10, range(92501), r"^eng(3|10)(_|$)"),
    # They read pages that are not the sequence's.
    KnownFault(Feature.PAGED_QUERY, 10, range(92800, _UNFIXED), r"^eng1[08](_|$)"),
    # Some sequences are wrong, and others at each run.
    KnownFault(Feature.DENSE_QUERY_ON_RAGGED_KEYS, 10, range(_UNFIXED), r"^eng(3|1[068])(_|$)"),
    # A sequence with no queries ends in an illegal instruction.
    KnownFault(Feature.RAGGED_QUERIES, 12, range(92600), r"^eng11(_|$)"),
    # Half of the keys are left out.
    KnownFault(Feature.WIDE_RAGGED_BACKWARD, 9, range(92501), r"^eng6(_|$)"),
    # Their tiles of 64 keys end in a misaligned address.
    KnownFault(Feature.FLOAT32_BIAS, 10, range(92800, _UNFIXED), r"^eng1[08](_|$)"),
    # Knob 38 is STREAM_K. The parts of its split sums miss their scales.
    KnownFault(Feature.FP8_ATTENTION, 10, range(92400, 92600), r"_k38=1(_|$)"),
    # These two engines read k in place of v.
    KnownFault(Feature.WIDE_VALUE_HEADS, 10, range(92301, 92900), r"^eng1[08](_|$)"),
    # Only the first expert is computed.
    KnownFault(Feature.FP8_EXPERTS, 12, range(91800, 92100), r"^"),
]


def has_fp8_kernels_that_upcast(gpu: Gpu) -> bool:
    """Returns whether an older GPU's kernel may take FP8 here, and multiply it as float16."""
    return gpu.generation in (9, 10)  # Hopper, and Blackwell for data centres.


def _forward_features(traits: AttentionTraits) -> dict[Feature, bool]:
    """Returns whether each feature that belongs to a forward pass applies."""
    has_one_query = traits.queries == 1
    if traits.is_fp8:
        return {
            Feature.UNPADDED_FP8_QUERY: has_one_query and not traits.has_lengths,
            Feature.PAGED_FP8_QUERY: has_one_query and traits.is_paged,
        }
    is_half_ragged = traits.has_ragged_keys and not traits.has_ragged_queries
    return {
        Feature.ONE_QUERY: has_one_query,
        Feature.PAGED_QUERY: has_one_query and traits.is_paged,
        Feature.DENSE_QUERY_ON_RAGGED_KEYS: has_one_query and is_half_ragged,
        Feature.EMPTY_SEQUENCES: traits.may_be_empty,
        Feature.RAGGED_QUERIES: traits.has_ragged_queries,
        Feature.FLOAT32_BIAS: traits.has_float32_bias,
    }


def attention_features(traits: AttentionTraits) -> frozenset[Feature]:
    """Returns the features of an attention, of which `wrong_plans` looks up the faults."""
    applies = {
        Feature.FP8_ATTENTION: traits.is_fp8,
        Feature.WIDE_VALUE_HEADS: traits.key_size <= 128 < traits.value_size,
    }
    if traits.is_backward:
        is_wide = 192 < traits.key_size <= 256 and 64 < traits.value_size <= 128
        applies[Feature.WIDE_RAGGED_BACKWARD] = is_wide and traits.has_ragged_queries
    else:
        applies |= _forward_features(traits)
    return frozenset(feature for feature in applies if applies[feature])


def may_get_one_query_wrong(gpu: Gpu) -> bool:
    """Returns whether some version of cuDNN gets 16-bit attention of one query wrong here."""
    return any(fault.generation == gpu.generation for fault in _ONE_QUERY_FAULTS)


def wrong_plans(features: Collection[Feature], capability: int, version: int) -> tuple[str, ...]:
    """Returns regexes for the names of the plans that must not run a graph with these features.

    For example, "^eng9(_|$)" matches every plan of engine 9, and "^" matches any plan. `capability`
    is 900 for compute capability 9.0, and `version` is 92400 for cuDNN 9.24.0.
    """
    generation = capability // 100
    return tuple(
        fault.plans
        for fault in KNOWN_FAULTS
        if fault.feature in features
        and fault.generation == generation
        and version in fault.versions
    )
