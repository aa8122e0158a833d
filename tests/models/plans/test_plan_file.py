import json

import torch
from small_runs import entry_of

import dtype_bridge as db
from dtype_bridge.models.plans.entries import CachePlan, OperatorPlan
from dtype_bridge.models.plans.plan_file import to_text
from dtype_bridge.tensors.schemes import PRESETS


def test_each_entry_has_a_line_with_its_schemes_and_what_differs_from_the_defaults():
    fields = {
        "operators": {"é": OperatorPlan(scheme=PRESETS["fp8"], sqnr=1.5), "b": OperatorPlan()},
        "caches": {"c": CachePlan(key_amax=0.0)},
        "paths": {},
        "notes": ("one", "two"),
        "scheme": torch.float16,
    }
    assert to_text(fields).split("\n") == [
        "{",
        '  "format": "dtype_bridge.plan",',
        '  "version": 3,',
        '  "operators": {',
        '    "é": {"activations": null, "scheme": "fp8", "sqnr": 1.5},',
        '    "b": {"activations": null, "scheme": null}',
        "  },",
        '  "caches": {',
        '    "c": {"key_amax": 0.0}',
        "  },",
        '  "paths": {},',
        '  "notes": ["one", "two"],',
        '  "scheme": "float16"',
        "}",
        "",
    ]


def test_a_scheme_with_no_name_is_written_as_its_fields_and_an_equal_default_is_left_out():
    layer = entry_of(scheme=db.Scheme("int4", 7), bias_bytes=0.0, fuse=False)
    written = json.loads(to_text({"layers": {"fc": layer}}))["layers"]["fc"]
    assert (written["scheme"]["element"], written["scheme"]["block"]) == ("int4", [7])
    assert written["fuse"] is False and "bias_bytes" not in written
