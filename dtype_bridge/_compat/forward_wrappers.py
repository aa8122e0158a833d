"""The wrappers that accelerate, diffusers and transformers put in place of a module's forward.

Each keeps the method that it found, which is that of the module's class at the time.
"""

import inspect
from typing import Any, NamedTuple

from torch import nn

_DIFFUSERS_OFFLOAD_HOOKS = {
    "group_offloading",
    "layer_execution_tracker",
    "lazy_prefetch_group_offloading",
}


class ForwardSlot(NamedTuple):
    """The place where a forward is kept: `getattr(owner, attribute)`."""

    owner: object
    attribute: str

    def get(self) -> Any:
        return getattr(self.owner, self.attribute)

    def point_at(self, module: nn.Module) -> None:
        """Stores here the forward of the module's present class, bound to the module."""
        setattr(self.owner, self.attribute, type(module).forward.__get__(module))


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    """Returns diffusers' hooks on a module, by name."""
    registry = vars(module).get("_diffusers_hook")
    return {} if registry is None else registry.hooks


def _wrapped_slot(module: nn.Module, wrapper: Any) -> ForwardSlot | None:
    """Returns where a wrapper keeps the forward that it calls, or None if we do not know it.

    `wrapper` is a callable that stands in for the forward of `module`. It is recognised by the
    library that defines it, and by its name or the variables of its closure.
    """
    function = getattr(wrapper, "func", wrapper)  # It may be a functools.partial.
    if not inspect.isfunction(function):
        return None
    library = function.__globals__.get("__name__", "").partition(".")[0]
    closure_cells = dict(
        zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    )
    if library == "accelerate" and function.__name__ == "new_forward":
        return ForwardSlot(module, "_old_forward")
    if library == "diffusers" and "function_reference" in closure_cells:
        # diffusers' record of the forward that one of its hooks wraps.
        reference = closure_cells["function_reference"].cell_contents
        # A hook with a forward of its own moves the one that it wraps to `original_forward`.
        hook_has_forward = reference.original_forward is not None
        return ForwardSlot(reference, "original_forward" if hook_has_forward else "forward")
    if library == "transformers" and "original_forward" in closure_cells:  # Its tensor parallelism.
        # The forward is a variable of the closure, which is read and set through its cell.
        return ForwardSlot(closure_cells["original_forward"], "cell_contents")
    return None


def innermost_slot(module: nn.Module) -> ForwardSlot | None:
    """Returns where the wrappers keep the class's own forward.

    It is None if there are no wrappers, or if one of them is unknown.
    """
    # The outermost wrapper is an attribute of the instance. Each step goes one wrapper inwards.
    slot = ForwardSlot(module, "forward") if "forward" in vars(module) else None
    while slot is not None:
        forward = slot.get()
        is_bound = getattr(forward, "__self__", None) is module
        if is_bound and forward.__func__ is type(module).forward:
            return slot
        slot = _wrapped_slot(module, forward)
    return None


def reaches_own_forward(module: nn.Module) -> bool:
    """Whether only offloading and sharding stand between a call and the class's own forward."""
    if "forward" not in vars(module):
        return True
    only_offloads = diffusers_hooks(module).keys() <= _DIFFUSERS_OFFLOAD_HOOKS
    return only_offloads and innermost_slot(module) is not None
