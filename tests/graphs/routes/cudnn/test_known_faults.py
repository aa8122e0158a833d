"""Which graphs, GPUs and versions of cuDNN each known fault bars plans for."""

import re

import pytest

from dtype_bridge.graphs.gpus import Gpu
from dtype_bridge.graphs.routes.cudnn.known_faults import (
    AttentionTraits,
    Feature,
    attention_features,
    has_fp8_kernels_that_upcast,
    may_get_one_query_wrong,
    wrong_plans,
)

ENGINES = {f"eng{number}" for number in range(20)}
OLDEST, NEWEST = 90000, 99999


def barred(feature, capability, version, names=ENGINES):
    patterns = wrong_plans({feature}, capability, version)
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


@pytest.mark.parametrize(
    ("feature", "capability", "first", "last", "engines"),
    [
        (Feature.ONE_QUERY, 1000, 91900, 92400, range(20)),
        (Feature.ONE_QUERY, 1100, 92402, 92500, range(20)),
        (Feature.EMPTY_SEQUENCES, 900, OLDEST, 92499, [9]),
        (Feature.UNPADDED_FP8_QUERY, 1000, OLDEST, 92500, range(20)),
        (Feature.PAGED_FP8_QUERY, 1030, OLDEST, 92500, [3, 10]),
        (Feature.PAGED_QUERY, 1000, 92800, NEWEST, [10, 18]),
        (Feature.DENSE_QUERY_ON_RAGGED_KEYS, 1000, OLDEST, NEWEST, [3, 10, 16, 18]),
        (Feature.RAGGED_QUERIES, 1210, OLDEST, 92599, [11]),
        (Feature.WIDE_RAGGED_BACKWARD, 900, OLDEST, 92500, [6]),
        (Feature.FLOAT32_BIAS, 1000, 92800, NEWEST, [10, 18]),
        (Feature.WIDE_VALUE_HEADS, 1000, 92301, 92899, [10, 18]),
        (Feature.FP8_EXPERTS, 1200, 91800, 92099, range(20)),
    ],
)
def test_a_fault_bars_its_engines_from_its_first_version_to_its_last(
    feature, capability, first, last, engines
):
    expected = {f"eng{number}" for number in engines}
    assert barred(feature, capability, first) == barred(feature, capability, last) == expected
    assert first == OLDEST or not barred(feature, capability, first - 1)
    assert last == NEWEST or not barred(feature, capability, last + 1)
    assert not barred(feature, 890, first) and not barred(feature, 1300, first)
    assert wrong_plans(set(), capability, first) == ()


@pytest.mark.parametrize(
    ("version", "is_wrong"), [(92399, False), (92400, True), (92599, True), (92600, False)]
)
def test_fp8_attention_loses_only_the_plans_that_split_their_sums(version, is_wrong):
    split = {"eng1_k38=1", "eng1_k38=1_k40=0"}
    names = split | {"eng1_k38=0", "eng1_k38=12", "eng1_k138=1"}
    assert barred(Feature.FP8_ATTENTION, 1000, version, names) == (split if is_wrong else set())


@pytest.mark.parametrize(
    ("capability", "upcasts", "one_query"),
    [
        (890, False, False),
        (900, True, False),
        (1030, True, True),
        (1100, False, True),
        (1200, False, False),
    ],
)
def test_the_gpus_whose_kernels_need_care_are_known(capability, upcasts, one_query):
    gpu = Gpu("a GPU", capability, 100, 1000)
    assert (has_fp8_kernels_that_upcast(gpu), may_get_one_query_wrong(gpu)) == (upcasts, one_query)


RAGGED_BACKWARD = {"is_backward": True, "has_ragged_queries": True}


@pytest.mark.parametrize(
    ("traits", "features"),
    [
        ({}, ""),
        ({"queries": 1}, "ONE_QUERY"),
        ({"queries": 1, "is_paged": True}, "ONE_QUERY PAGED_QUERY"),
        ({"is_paged": True, "has_ragged_keys": True}, ""),
        ({"queries": 1, "has_ragged_keys": True}, "ONE_QUERY DENSE_QUERY_ON_RAGGED_KEYS"),
        (
            {"queries": 1, "has_ragged_keys": True, "has_ragged_queries": True},
            "ONE_QUERY RAGGED_QUERIES",
        ),
        ({"may_be_empty": True, "has_float32_bias": True}, "EMPTY_SEQUENCES FLOAT32_BIAS"),
        ({"is_fp8": True, "is_paged": True, "may_be_empty": True}, "FP8_ATTENTION"),
        ({"is_fp8": True, "queries": 1}, "FP8_ATTENTION UNPADDED_FP8_QUERY"),
        (
            {"is_fp8": True, "queries": 1, "has_lengths": True, "is_paged": True},
            "FP8_ATTENTION PAGED_FP8_QUERY",
        ),
        ({"key_size": 128, "value_size": 129}, "WIDE_VALUE_HEADS"),
        ({"value_size": 256}, "WIDE_VALUE_HEADS"),
        ({"key_size": 129, "value_size": 129}, ""),
        ({"value_size": 128}, ""),
        (RAGGED_BACKWARD | {"key_size": 193, "value_size": 65}, "WIDE_RAGGED_BACKWARD"),
        (RAGGED_BACKWARD | {"key_size": 256, "value_size": 128}, "WIDE_RAGGED_BACKWARD"),
        (RAGGED_BACKWARD | {"key_size": 192, "value_size": 128}, ""),
        (RAGGED_BACKWARD | {"key_size": 257, "value_size": 128}, ""),
        (RAGGED_BACKWARD | {"key_size": 256, "value_size": 64}, ""),
        (RAGGED_BACKWARD | {"key_size": 256, "value_size": 129}, ""),
        (RAGGED_BACKWARD | {"key_size": 256, "value_size": 32}, ""),
        (RAGGED_BACKWARD | {"key_size": 128, "value_size": 128}, ""),
        ({"is_backward": True, "queries": 1, "key_size": 256, "value_size": 128}, ""),
    ],
)
def test_an_attention_has_the_features_of_its_traits(traits, features):
    usual = {"is_fp8": False, "queries": 2, "key_size": 64, "value_size": 64}
    found = attention_features(AttentionTraits(**usual | traits))
    assert {feature.name for feature in found} == set(features.split())
