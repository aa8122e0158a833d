import pytest

from dtype_bridge.plumbing.tables import aligned_text, alike, titles


@pytest.mark.parametrize(
    ("names", "title"),
    [
        ([""], "(the model)"),
        (["a.007"], "a.007"),
        (["a.0.b", "a.1.b"], "a.{0-1}.b (x2)"),
        ([f"a.{n}.b.4" for n in (9, 3, 4, 5, 7, 10)], "a.{3-5,7,9-10}.b.4 (x6)"),
        (["fc1", "fc2"], "fc1, fc2"),
    ],
)
def test_names_that_differ_in_their_numbers_share_a_title(names, title):
    assert titles(names) == title


def test_layers_with_other_cells_keep_their_own_line():
    groups = list(alike({"a.0": "x", "a.1": "y", "a.2": "x"}))
    assert groups == [("a.{0,2} (x2)", ["a.0", "a.2"]), ("a.1", ["a.1"])]


def test_numbers_are_aligned_right_and_an_empty_column_is_left_out():
    rows = [("layer", "note", "bytes", "why"), ("a", "", "7", "long"), ("bb", "", "1,000,000", "")]
    assert aligned_text(rows).splitlines() == [
        "layer      bytes  why",
        "a              7  long",
        "bb     1,000,000",
    ]
