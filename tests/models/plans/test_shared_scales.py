import pytest
import torch
from small_runs import entry_of

import dtype_bridge as db
from dtype_bridge.models.plans.shared_scales import sharing_scales
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    ("q", "k", "expected"),
    [
        ({}, {}, ["q_proj"] * 3),
        ({}, {"group": "own"}, ["own"] * 3),
        ({"group": "one"}, {"group": "other"}, ["one", "other", None]),
        ({"scale_rule": "search"}, {}, [None] * 3),
        ({"scheme": db.Scheme("int4", 16, "e4m3", global_scale=True)}, {}, [None] * 3),
        ({"scheme": PRESETS["fp8"]}, {}, [None, "k_proj", "k_proj"]),
        ({"scheme": torch.bfloat16}, {"scheme": None}, [None] * 3),
    ],
)
def test_fused_layers_with_the_same_global_scale_scheme_join_one_group(q, k, expected):
    changes = {"q_proj": q, "k_proj": k, "v_proj": {}, "o_proj": {}}
    layers = {name: entry_of(**{"scheme": PRESETS["nvfp4"]} | own) for name, own in changes.items()}
    assert [entry.group for entry in sharing_scales(layers).values()] == [*expected, None]
    assert layers["v_proj"].group is None
