import re

import pytest
import torch
from small_runs import entry_of

from dtype_bridge.models.plans import plan_table
from dtype_bridge.models.plans.entries import CachePlan, OperatorPlan
from dtype_bridge.tensors.schemes import PRESETS

FP8 = PRESETS["fp8"]


def cells(layers=None, operators=None, caches=None, other_bytes=0, notes=()):
    text = plan_table.table(layers or {}, operators or {}, caches or {}, other_bytes, notes)
    return ["|".join(re.split(" {2,}", line)) for line in text.splitlines()]


def test_like_entries_share_a_line_and_the_total_adds_up_all():
    layer = entry_of(scheme=FP8, activations=FP8, input_range=(0, 1), sqnr=31.26, held_bytes=1920)
    layers = {"a.0": layer, "a.1": layer, "a.2": layer, "b": entry_of(reason="why", held_bytes=7)}
    add = OperatorPlan(activations=FP8, input_ranges=((0, 1),) * 3, sqnr=0.0, relu="relu()")
    linear = OperatorPlan(activations=FP8, scheme=PRESETS["int8"], input_ranges=((0, 1),))
    operators = {":add#0": add, ":linear#0": linear, ":mul#0": OperatorPlan(reason="because")}
    caches = {"c.0": CachePlan(), "c.1": CachePlan(), "c.2": CachePlan(key_amax=1)}
    assert cells(layers, operators, caches, 1001, ["A note."]) == [
        "layer|type|shape|weights|inputs|SQNR|bytes",
        "a.{0-2} (x3)|Linear|5x96|fp8|fp8, static|31.3 dB|1,464",
        "b|Linear|5x96|left|7|why",
        ":add#0|operator|fp8, static|0.0 dB|24|then relu",
        ":linear#0|operator|int8|fp8, static|8",
        ":mul#0|operator|left|because",
        "c.{0-1} (x2)|KV cache|fp8, static|16|not calibrated",
        "c.2|KV cache|fp8, static|8",
        "everything else|1,001",
        f"total|{1464 + 7 + 24 + 8 + 24 + 1001:,}|from {3 * 1920 + 7 + 1001:,}",
        "A note.",
    ]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"tied_to": "b"}, "0|tied to b"),
        ({"scale_rule": "nearest", "rotate": 32}, "484|nearest scales, rotated by 32"),
        ({"compute": torch.float16, "group": ""}, "484|computes in float16, shares its scale"),
        ({"norm": "bn", "relu": "relu()"}, "484|then bn, then relu"),
        ({"activations": FP8, "input_range": ()}, "fp8, static|484|not reached in calibration"),
        ({"activations": FP8}, "fp8|484"),
    ],
)
def test_a_layers_remarks_say_what_else_is_done_to_it(fields, ending):
    assert cells({"a": entry_of(scheme=FP8, **fields)})[1] == f"a|Linear|5x96|fp8|{ending}"
