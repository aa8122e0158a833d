"""Gives a module a subclass of its own class, so that it keeps its identity, hooks and methods.

Whatever such a class adds is named `_dtype_bridge_...`, so that it hides nothing of the user's.
"""

import typing
from typing import Any, ClassVar, SupportsIndex

from torch import nn

from dtype_bridge._compat.forward_wrappers import innermost_slot
from dtype_bridge._compat.torch import MODULE_TABLES


class Derived(nn.Module):
    """The base of the roles: mixins, such as Converted, that `derived` adds to a module's class."""

    _dtype_bridge_origin: ClassVar[tuple[Any, ...]]  # The arguments of `derived`.

    def __init_subclass__(cls) -> None:
        """The user's class is not told of these subclasses: it may register or refuse them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Makes an instance of the original class if it is called with arguments.

        peft makes an adapter by `type(layer)(...)`, and that has to be an ordinary layer.
        """
        # `_base_of` is None for a class that `derived` did not make.
        if (args or kwargs) and _base_of(cls) is not None:
            return _original(cls)(*args, **kwargs)
        return super().__new__(cls)

    @classmethod
    def _dtype_bridge_members(cls, base: type[nn.Module], *details: str) -> dict[str, Any]:
        """Returns the attributes to add to the subclass of `base`."""
        return {}

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickles the module with a recipe for its class, which pickle could not import by name."""
        return _blank, _construction(type(self)), self.__getstate__()


_classes: dict[tuple[object, ...], type[nn.Module]] = {}


def derived(role: type[Derived], base: type[nn.Module], *details: str) -> type[nn.Module]:
    """Returns the subclass of `base` that has this role. Each is made once.

    A role is a mixin. `derived(Converted, nn.Linear, "weight")` is a class with the bases Converted
    and nn.Linear. `details`, here "weight", go to the role's `_dtype_bridge_members`, which gives
    the class its attributes. Other details give another subclass.
    """
    origin = (role, base, *details)
    if origin not in _classes:
        members = {"_dtype_bridge_origin": origin, "__module__": base.__module__}
        members |= role._dtype_bridge_members(base, *details)
        name = str(members.pop("__name__", base.__name__))
        _classes.setdefault(origin, type(name, (role, base), members))  # The first thread wins.
    return _classes[origin]


def _base_of(cls: type) -> type[nn.Module] | None:
    """Returns the class that `derived` made this one from, or None if it did not make it."""
    origin = vars(cls).get("_dtype_bridge_origin")
    if origin is None:
        return None
    _, base, *_ = origin
    return base


def _construction(cls: type[Derived]) -> tuple[Any, ...]:
    """Returns how to make a derived class, which has no name that pickle could find.

    That is the arguments of `derived`, such as `(Converted, nn.Linear, "weight")`. A base that is
    itself derived becomes a nested tuple of the same form.
    """
    role, base, *details = cls._dtype_bridge_origin
    stored_base = base if _base_of(base) is None else _construction(base)
    return role, stored_base, *details


def _constructed(role: type[Derived], stored_base: Any, *details: str) -> type[nn.Module]:
    """Returns the class that `_construction` describes."""
    base = _constructed(*stored_base) if isinstance(stored_base, tuple) else stored_base
    return derived(role, base, *details)


def _blank(*construction: Any) -> nn.Module:
    """Returns an empty instance of a derived class. Pickles name this function."""
    return object.__new__(_constructed(*construction))


def _original(cls: type[nn.Module]) -> type[nn.Module]:
    """Returns the class that this one was before it was given any role."""
    while base := _base_of(cls):
        cls = base
    return cls


def original_class(module: nn.Module) -> type[nn.Module]:
    """Returns the module's class without what `derived` added: nn.Linear for a converted Linear."""
    return _original(type(module))


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Changes the module's class, also for the offloading and sharding that wrap its forward."""
    # Such a wrapper keeps the old class's bound forward, and would go on calling it. The slot is
    # where it keeps it, or None if there is no wrapper that we know.
    slot = innermost_slot(module)
    module.__class__ = cls
    if slot is not None:
        slot.point_at(module)


def revert(module: Derived) -> None:
    """Gives the module back the class that it had before the latest mixin was added."""
    _, base, *_ = module._dtype_bridge_origin
    set_class(module, base)


def shallow_copy(module: nn.Module, cls: type[nn.Module] | None = None) -> nn.Module:
    """Returns a copy that shares the tensors and children, but not the dicts that hold them."""
    twin = object.__new__(cls or type(module))
    vars(twin).update(vars(module))
    for table in MODULE_TABLES:
        vars(twin)[table] = dict(getattr(module, table).items())
    return twin


# What `training.convert` gives a layer: its settings, or else the reason that it is left out.
RECIPE_SETTINGS, LEFT_OUT = "_dtype_bridge_training", "_dtype_bridge_left_out"


def take_off_recipe(layer: nn.Module) -> bool:
    """Undoes `training.convert` for one layer, and returns whether it was on a recipe."""
    vars(layer).pop(LEFT_OUT, None)
    was_on_recipe = vars(layer).pop(RECIPE_SETTINGS, None) is not None
    # If FSDP, say, has since subclassed our class, ours stays. Without settings it does nothing.
    if was_on_recipe and _base_of(type(layer)) is not None:
        revert(typing.cast(Derived, layer))
    return was_on_recipe
