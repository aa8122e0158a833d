import pytest

from dtype_bridge.plumbing.linked_sets import linked_sets


@pytest.mark.parametrize(
    ("links", "sets"),
    [("", []), ("a", ["a"]), ("ab cd e", ["ab", "cd", "e"]), ("ab xy cd db aa", ["abcd", "xy"])],
)
def test_chains_of_links_are_joined_in_the_order_of_first_mention(links, sets):
    assert ["".join(sorted(members)) for members in linked_sets(links.split())] == sets
