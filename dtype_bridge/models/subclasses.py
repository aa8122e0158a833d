"""Gives a module a subclass of its own class, so that it keeps its identity, hooks and methods.

Whatever such a class adds is named `_dtype_bridge_...`, so that it hides nothing of the user's.
"""

from typing import Any, ClassVar

from torch import nn


class Derived(nn.Module):
    """The base of the roles that a module can be given."""

    _dtype_bridge_origin: ClassVar[tuple[Any, ...]]  # The arguments of `derived`.

    def __init_subclass__(cls) -> None:
        """The user's class is not told of these subclasses: it may register or refuse them."""

    @classmethod
    def _dtype_bridge_members(cls, base: type[nn.Module], *details: Any) -> dict[str, Any]:
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, _recipe(type(self)), self.__getstate__()


_classes: dict[tuple[Any, ...], type] = {}


def derived(role: type[Derived], base: Any, *details: Any) -> Any:
    if (origin := (role, base, *details)) not in _classes:
        members = {"_dtype_bridge_origin": origin, "__module__": base.__module__}
        members |= role._dtype_bridge_members(base, *details)
        name = members.pop("__name__", base.__name__)
        _classes.setdefault(origin, type(name, (role, base), members))
    return _classes[origin]


def _base_of(cls: Any) -> Any:
    """None for a class that is not derived, or is a subclass of a derived one."""
    return vars(cls).get("_dtype_bridge_origin", (None, None))[1]


def _recipe(cls: Any) -> tuple[Any, ...]:
    """A derived class has no name that pickle could find, so it is stored as how to make it."""
    role, base, *details = cls._dtype_bridge_origin
    return role, _recipe(base) if _base_of(base) else base, *details


def _cooked(role: type[Derived], base: Any, *details: Any) -> Any:
    return derived(role, _cooked(*base) if isinstance(base, tuple) else base, *details)


def _blank(*recipe: Any) -> Any:
    return object.__new__(_cooked(*recipe))


def original_class(module: nn.Module) -> type[nn.Module]:
    cls = type(module)
    while base := _base_of(cls):
        cls = base
    return cls


def revert(module: Derived) -> None:
    """Takes the module's latest role away."""
    module.__class__ = module._dtype_bridge_origin[1]


def shallow_copy(module: nn.Module, cls: type | None = None) -> Any:
    """Another module with the same tensors and children, which can be replaced in it alone."""
    twin: Any = object.__new__(cls or type(module))
    vars(twin).update(vars(module))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(twin)[table] = dict(getattr(module, table).items())
    return twin
