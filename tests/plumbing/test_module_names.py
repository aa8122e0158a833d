import pytest

from dtype_bridge import ArgumentError
from dtype_bridge.plumbing import module_names


def test_the_lineage_starts_at_the_root():
    assert module_names.lineage("") == [""]
    assert module_names.lineage("a.0.b") == ["", "a", "a.0", "a.0.b"]


@pytest.mark.parametrize(("parent", "child", "name"), [("", "a", "a"), ("a.0", "b", "a.0.b")])
def test_a_name_is_its_parents_and_its_own(parent, child, name):
    assert (module_names.joined(parent, child), module_names.parent_of(name)) == (name, parent)


def test_names_as_they_are_typed_and_shown():
    assert module_names.in_unicode_nfc("e\N{COMBINING ACUTE ACCENT}") == "\xe9"
    assert [module_names.shown(name) for name in ("", "a")] == ["(the model)", "a"]


@pytest.mark.parametrize("source", ["(", "a{99999999999}", "(" * 5000 + ")" * 5000], ids=range(3))
def test_a_bad_pattern_names_its_entry(source):
    with pytest.raises(ArgumentError, match="'re:x' is not a valid pattern"):
        module_names.regex(source, "re:x")
