"""Where the private objects that stored pickles name are today."""

import importlib
import sys
from types import ModuleType

# A module that an earlier version's pickles name -> the modules that have those objects now.
_MOVED = {
    "derived": ["subclasses"],
    "entries": ["plans.entries"],
    "layers": ["runtime.layers", "runtime.old_folds"],
    "planning": ["plans.plan"],
    "replay": ["static.replay"],
    "runtime.replay": ["static.replay"],
}


def register() -> None:
    """Makes each old module importable, as an alias of the new ones.

    pickle imports the package first, and then finds the old module among those loaded.
    """
    for old, homes in _MOVED.items():
        alias = ModuleType(f"{__package__}.{old}")
        sys.modules[alias.__name__] = alias
        for home in homes:
            for name, value in vars(importlib.import_module(f"{__package__}.{home}")).items():
                if not name.startswith("__"):
                    setattr(alias, name, value)
