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
    "runtime.layers": ["runtime.old_folds"],
    "runtime.replay": ["static.replay"],
}


def register() -> None:
    """Makes each old module importable, with the objects that have moved out of it.

    pickle imports the package first, and then finds the old module among those loaded.
    """
    for old, homes in _MOVED.items():
        path = f"{__package__}.{old}"
        alias = sys.modules.setdefault(path, ModuleType(path))
        for home in homes:
            for name, value in vars(importlib.import_module(f"{__package__}.{home}")).items():
                if not name.startswith("__"):
                    vars(alias).setdefault(name, value)
