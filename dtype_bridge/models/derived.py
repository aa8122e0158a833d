"""Gives a module a subclass of its own class, so that it keeps its identity, hooks and methods."""

from typing import Any, ClassVar

from torch import nn


class Derived(nn.Module):
    """The base of the roles that a module can be given."""

    prefix: ClassVar[str] = ""  # Of the subclass's name.
    origin: ClassVar[tuple[Any, ...]]  # The arguments of `derived`.

    @classmethod
    def members(cls, base: type[nn.Module], *details: Any) -> dict[str, Any]:
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self.origin, self.__getstate__()


_classes: dict[tuple[Any, ...], type] = {}


def derived(role: type[Derived], base: Any, *details: Any) -> Any:
    if (origin := (role, base, *details)) not in _classes:
        members = {"origin": origin, "__module__": base.__module__} | role.members(base, *details)
        _classes.setdefault(origin, type(role.prefix + base.__name__, (role, base), members))
    return _classes[origin]


def _blank(*origin: Any) -> Any:
    return object.__new__(derived(*origin))


def original_class(module: nn.Module) -> type[nn.Module]:
    return module.origin[1] if isinstance(module, Derived) else type(module)
