"""Where the private objects that version 1's pickles name are today."""

import importlib
import sys
from types import ModuleType

# The old module -> the new one. Pickles also name `derived` and `stored`, which have not moved.
_MOVED = {
    "entries": "plans.entries",
    "planning": "plans.plan",
    "layers": "runtime.layers",
    "replay": "runtime.replay",
}


def register() -> None:
    """pickle imports the package first, and then finds the old module among those loaded."""
    for old, new in _MOVED.items():
        alias = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        current = vars(importlib.import_module(f"{__package__}.{new}"))
        vars(alias).update({name: value for name, value in current.items() if name[0] != "_"})
