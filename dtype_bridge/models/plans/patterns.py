"""How `skip`, `overrides` and `groups` pick modules: by name, glob, regex or class."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.plumbing.module_names import in_unicode_nfc, regex


def _literal_parts(glob: str) -> list[str]:
    """Returns a glob's parts that have no wildcard: "layers" and "mlp" for "layers.*.mlp"."""
    # A set of characters in brackets is a wildcard too, and may hold a dot.
    parts = re.sub(r"\[.*\]", "?", glob).split(".")
    return [part for part in parts if "*" not in part and "?" not in part]


class Pattern:
    """Matches a module itself. The caller extends a match to the module's children."""

    def __init__(self, given: object) -> None:
        """`given` is a class, a compiled regex, "re:" and a regex, or a name or glob.

        A name or glob matches the end of a dotted name. Raises for anything else.
        """
        self.given = given
        self.matched = False  # Whether it has matched anything so far.
        self.parts: list[str] = []  # The parts that every matching name has. Only a glob has any.
        if isinstance(given, type):
            return
        if isinstance(given, re.Pattern):
            self._regex = re.compile(in_unicode_nfc(given.pattern), given.flags)
            return
        if not isinstance(given, str) or not given.strip():
            raise ArgumentError(f"A pattern is a name, a glob, 're:...' or a class, not {given!r}.")
        text = in_unicode_nfc(given.strip())  # Names are normalized alike when they are matched.
        if text.startswith("re:"):
            self._regex = regex(text.removeprefix("re:"), text)  # An error quotes `text`.
        else:
            glob = text.strip(".").removesuffix(".weight")
            # The match starts at a whole part, so "proj" matches "mlp.proj" but not "mlp.up_proj".
            self._regex = regex(rf"(?:^|\.){fnmatch.translate(glob)}", text)
            self.parts = _literal_parts(glob)

    def matches(self, name: str, module: object = None) -> bool:
        """Returns whether the name matches, or for a class the module. A match sets `matched`."""
        if isinstance(self.given, type):
            is_match = isinstance(module, self.given)
        else:
            is_match = bool(name and self._regex.search(in_unicode_nfc(name)))
        self.matched |= is_match
        return is_match

    def __str__(self) -> str:
        return self.given.__name__ if isinstance(self.given, type) else repr(self.given)


class Names:
    """Names, each with its module if it has one, indexed so that a pattern tries few of them."""

    def __init__(self, modules: Mapping[str, object]) -> None:
        self._by_name = modules
        self._with_part: dict[str, list[str]] = defaultdict(list)
        for name in modules:
            for part in set(in_unicode_nfc(name).split(".")):
                self._with_part[part].append(name)

    def matching(self, pattern: Pattern) -> set[str]:
        """Returns the names that the pattern matches."""
        # A match of the glob "layers.*.mlp" must have the parts "layers" and "mlp". For speed, only
        # the names with the rarest such part are tried. A regex or a class tries every name.
        names_for_each_part = [self._with_part.get(part, []) for part in pattern.parts]
        names = min(names_for_each_part, key=len) if names_for_each_part else self._by_name
        return {name for name in names if pattern.matches(name, self._by_name[name])}


def patterns(given: object) -> list[Pattern]:
    """Returns a list of patterns, given one, several or None."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str | type):
        return [Pattern(one) for one in given]
    return [Pattern(given)]
