"""The table of GPUs, their names and descriptions, and the target of a call."""

import json

import pytest

import dtype_bridge as db
from dtype_bridge.graphs.gpus import find_gpu


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("H200", 900),
        ("gb200", 1000),
        ("sm_90a", 900),
        ("SM120", 1200),
        ("NVIDIA H100 80GB HBM3", 900),
    ],
)
def test_cards_go_by_their_usual_names(name, version):
    assert find_gpu(name).capability == version


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ("h1000", "Did you mean 'h100'"),
        ("{oops", "not JSON"),
        (3, "one of"),
        (
            json.loads(find_gpu("h100").properties) | {"multiProcessorCount": 0},
            "multiProcessorCount",
        ),
    ],
)
def test_a_bad_card_is_named(gpu, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        find_gpu(gpu)
