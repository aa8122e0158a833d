"""The offload hooks of accelerate and diffusers, which replace a module's forward."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError

_GROUP = "group_offloading"
_DIFFUSERS_HOOKS = {_GROUP, "layer_execution_tracker", "lazy_prefetch_group_offloading"}


def _diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    registry = vars(module).get("_diffusers_hook")
    return {} if registry is None else registry.hooks


def _is_own_forward(module: nn.Module, forward: object) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward


def has_only_offload_hooks(module: nn.Module) -> bool:
    """Whether nothing but such hooks stands between a call and the class's own forward."""
    if hooks := _diffusers_hooks(module):
        return hooks.keys() <= _DIFFUSERS_HOOKS
    attributes = vars(module)
    is_hooked = "_hf_hook" in attributes
    return _is_own_forward(module, attributes["_old_forward" if is_hooked else "forward"])


def _forget_bound_forwards(modules: list[nn.Module]) -> None:
    """A hook that is removed leaves the old class's forward behind, bound to the module."""
    for module in modules:
        if _is_own_forward(module, vars(module).get("forward")):
            del vars(module)["forward"]


@contextlib.contextmanager
def _without_accelerate(model: nn.Module) -> Iterator[None]:
    hooked = {
        module: vars(module)["_hf_hook"] for module in model.modules() if "_hf_hook" in vars(module)
    }
    if not hooked:
        yield
        return
    from accelerate import hooks

    old_modules = set(model.modules())
    for module in hooked:
        hooks.remove_hook_from_module(module)
    _forget_bound_forwards(list(hooked))
    try:
        yield
    finally:
        for module, hook in hooked.items():
            for part in getattr(hook, "hooks", [hook]):
                if not getattr(part, "offload", False):
                    continue
                part.weights_map = None  # The hook then takes the tensors that are there now.
                part.tied_params_map = None
                new_children = [] if part.place_submodules else set(module.children()) - old_modules
                for child in new_children:
                    hooks.add_hook_to_module(child, copy.copy(part))
            hooks.add_hook_to_module(module, hook)


@contextlib.contextmanager
def _without_group_offloading(model: nn.Module) -> Iterator[None]:
    hooks = [_diffusers_hooks(module).get(_GROUP) for module in model.modules()]
    hook = next(filter(None, hooks), None)
    if hook is None:
        yield
        return
    if hook.config.offload_to_disk_path:
        raise ArgumentError("The weights are offloaded to disk. Convert first, and then offload.")
    from diffusers.hooks import group_offloading
    from diffusers.hooks.hooks import HookRegistry

    for name in _DIFFUSERS_HOOKS:
        HookRegistry.check_if_exists_or_initialize(model).remove_hook(name, recurse=True)
    _forget_bound_forwards(list(model.modules()))
    try:
        yield
    finally:
        group_offloading._apply_group_offloading(model, hook.config)


@contextlib.contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Takes the hooks off, which brings the weights into memory, and then hooks what is there."""
    with _without_group_offloading(model), _without_accelerate(model):
        yield
