import re
from unittest import mock

import pytest
from torch import nn

import dtype_bridge as db
from dtype_bridge.models.plans.patterns import Names, Pattern, patterns

MODULES = dict.fromkeys(
    ["", "a", "a.1", "a.1.gate", "a.10.gate", "a.1.gate_proj", "b.a", "caf\xe9"]
)
MODULES["b.conv"] = nn.Conv1d(1, 1, 1)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("a", {"a", "b.a"}),
        (" .a.1. ", {"a.1"}),
        ("1.gate.weight", {"a.1.gate"}),
        ("ate", set()),
        ("a.*.gate", {"a.1.gate", "a.10.gate"}),
        ("a.1?.gate", {"a.10.gate"}),
        ("[ab].[!x.].gate", {"a.1.gate"}),
        ("*", set(MODULES) - {""}),
        ("re:1.g", {"a.1.gate", "a.1.gate_proj"}),
        (re.compile("^B", re.IGNORECASE), {"b.a", "b.conv"}),
        ("cafe\u0301", {"caf\xe9"}),
        (re.compile("e\u0301"), {"caf\xe9"}),
        (nn.Module, {"b.conv"}),
    ],
)
def test_a_pattern_matches_whole_parts_at_the_end_of_a_name(given, expected):
    pattern = Pattern(given)
    assert Names(MODULES).matching(pattern) == expected and pattern.matched is bool(expected)


def test_a_pattern_remembers_any_match_and_is_tried_only_on_names_with_its_rarest_part():
    pattern = Pattern("a.*.gate_proj")
    assert pattern.matched is False and pattern.parts == ["a", "gate_proj"]
    for name, is_match in ("a.1.gate_proj", True), ("a.2.gate_proj", True), ("b", False):
        assert (pattern.matches(name), pattern.matched) == (is_match, True)
    with mock.patch.object(pattern, "matches") as matches:
        Names(MODULES).matching(pattern)
    matches.assert_called_once_with("a.1.gate_proj", None)


@pytest.mark.parametrize(
    ("given", "expected"),
    [(None, []), ("ab", ["'ab'"]), (nn.Sequential, ["Sequential"]), (iter("ab"), ["'a'", "'b'"])],
)
def test_patterns_come_one_or_several_at_a_time(given, expected):
    assert list(map(str, patterns(given))) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [(3, "a class, not 3"), (" ", "a class, not ' '"), ("re:(", "not a valid")],
)
def test_a_bad_pattern_is_refused(given, message):
    with pytest.raises(db.ArgumentError, match=message):
        patterns(given)
