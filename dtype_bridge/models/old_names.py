"""Where the private objects that stored pickles name are today."""

import pkgutil
import sys
from types import ModuleType

_REPLAY = {name: f"static.replay:{name}" for name in ("Script", "Scripted", "Step", "scripted")}
_LAYERS = {"Converted": "layers.converted:Converted", "Folded": "layers.migrations:Folded"}
# A module that an earlier version's pickles name -> its objects, each with today's place.
_MOVED = {
    "derived": {"_blank": "subclasses:_blank"},
    "entries": {
        "LayerPlan": "plans.entries:LayerPlan",
        "OperatorPlan": "plans.entries:OperatorPlan",
    },
    "layers": _LAYERS,
    "planning": {"Plan": "plans.plan:Plan"},
    "replay": _REPLAY,
    "runtime": {},
    "runtime.kv_cache": {"round_keys_and_values": "layers.kv_cache:round_keys_and_values"},
    "runtime.layers": _LAYERS,
    "runtime.replay": _REPLAY,
    "runtime.save_guard": {"SaveGuard": "layers.migrations:old_save_guard"},
    "runtime.weight_lookup": {"WeightLookup": "layers.model_methods:WeightLookup"},
    "stored": dict.fromkeys(["Stored", "StoredWeight"], "layers.migrations:OldChild"),
}


def register() -> None:
    """Makes each old module importable, with the objects that have moved out of it.

    pickle imports the package first, and then finds the old module among those loaded.
    """
    for old_module, places in _MOVED.items():
        path = f"{__package__}.{old_module}"
        alias = sys.modules.setdefault(path, ModuleType(path))
        for name, place in places.items():
            setattr(alias, name, pkgutil.resolve_name(f"{__package__}.{place}"))
