"""Where the private objects that stored pickles name are today."""

import importlib
import sys
from types import ModuleType

# A module that an earlier version's pickles name -> the module that has those objects now.
_MOVED = {
    "derived": "subclasses",
    "entries": "plans.entries",
    "layers": "runtime.layers",
    "planning": "plans.plan",
    "replay": "static.replay",
    "runtime.replay": "static.replay",
}


def register() -> None:
    """pickle imports the package first, and then finds the old module among those loaded."""
    for old, new in _MOVED.items():
        alias = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        current = vars(importlib.import_module(f"{__package__}.{new}"))
        vars(alias).update({name: value for name, value in current.items() if name[:2] != "__"})
