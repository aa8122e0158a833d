"""Joins sets that have a member in common."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

_Member = TypeVar("_Member", bound=Hashable)


def linked_sets(links: Iterable[Iterable[_Member]]) -> list[list[_Member]]:
    """Merges the groups in `links` that have a member in common, directly or through others.

    [[a, b], [c], [b, d]] gives [[a, b, d], [c]]. The results are in the order of first mention.
    """
    neighbours: dict[_Member, list[_Member]] = defaultdict(list)
    for group in map(list, links):
        # Tying each member to the group's first, both ways, is enough to connect them all.
        for member in group:
            neighbours[member].append(group[0])
            neighbours[group[0]].append(member)
    sets = []
    seen = set()
    for first in neighbours:
        if first in seen:
            continue
        seen.add(first)
        members = [first]
        for member in members:  # The list grows as it is read.
            unseen = [other for other in dict.fromkeys(neighbours[member]) if other not in seen]
            seen.update(unseen)
            members += unseen
        sets.append(members)
    return sets
