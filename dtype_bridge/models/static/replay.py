"""Runs a calibrated module: quantizes its functional calls, and holds it to the paths seen.

A step is a functional call of a kind that is quantized, written "add()". A path is the steps of one
run of a forward. A module's script has the paths that calibration saw, and the plan for each call.
A replay follows one run of the forward through that script.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from dtype_bridge._compat.torch import (
    ModuleWithStorageHooks,
    buffers_of,
    checkpointing_state,
    function_mode_stack,
    remove_forward_hooks,
    tree_leaves,
)
from dtype_bridge.dtypes.errors import DTypeBridgeError
from dtype_bridge.models.layers.moving import Transform, moved_only
from dtype_bridge.models.layers.storage import SCALES
from dtype_bridge.models.plans.entries import OperatorPlan, caller_and_kind, operator_name
from dtype_bridge.models.static.functions import Args, Kwargs, as_call, run_quantized
from dtype_bridge.models.subclasses import Derived, derived, original_class, set_class, shallow_copy
from dtype_bridge.plumbing.module_names import shown

# The calls of one run of a forward, in order. Each is a step, such as "add()".
CallSequence = tuple[str, ...]
SCRIPT = "_dtype_bridge_script"


class PathError(DTypeBridgeError, RuntimeError):
    """A run took a path through the quantized operators that calibration did not see."""


@dataclass(frozen=True)
class Script:
    """What one module's forward is expected to do."""

    module: str
    paths: tuple[CallSequence, ...]
    steps: CallSequence  # The steps that count. Any others may come and go.
    operators: dict[str, tuple[OperatorPlan, int]]  # With the first of their rows of scales.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads a pickle, and keeps only the steps of its operators' kinds.

        Up to version 0.2, the steps also had the layers, norms and relus that were fused.
        """
        steps = {f"{kind}()" for _, kind in map(caller_and_kind, state["operators"])}
        vars(self).update(
            module=state["module"],
            paths=keeping_only_steps(state["paths"], steps),
            steps=tuple(sorted(steps)),
            operators=state["operators"],
        )


def keeping_only_steps(paths: Iterable[CallSequence], steps: set[str]) -> tuple[CallSequence, ...]:
    """Drops from each path the calls that are not in `steps`, and returns the distinct results.

    With the steps {"add()"}, the path ("add()", "mul()", "add()") becomes ("add()", "add()").
    """
    return tuple(sorted({tuple(step for step in path if step in steps) for path in paths}))


def _checkpoint_region() -> tuple[object, ...]:
    """Returns a value that differs inside a region that activation checkpointing recomputes."""
    if torch.compiler.is_compiling():  # There the recomputation is traced with the replay.
        return ()
    return checkpointing_state()


class _Replay(TorchFunctionMode):
    """The mode under which one call of a module's forward has its functional calls quantized.

    All that changes during the call lives here, so threads share nothing.
    """

    def __init__(self, script: Script, scales: Tensor | None) -> None:
        super().__init__()
        self.script = script
        self.scales = scales
        self.paths = list(script.paths)  # Those that begin with the steps taken so far.
        self.taken: list[str] = []
        self.depth = 0  # How many calls of other modules are running inside this forward.
        self.checkpointing_at_start = _checkpoint_region()
        self.is_recomputed = False  # Whether backward would take a step again, outside the replay.

    def _path_error(self, name: str | None, next_steps: list[str | None]) -> PathError:
        """Returns the error for a step that is none of `next_steps`. None stands for the return."""
        expected = " or ".join(sorted({step or "the return" for step in next_steps}))
        position = len(self.taken)
        where = f"after {self.taken[-1]} (step {position})" if position else "at its start"
        return PathError(
            f"{shown(self.script.module)} took another path than in calibration: {where}, "
            f"{expected} was expected, but {name or 'the return'} came. Calibrate on batches "
            "that take this path too, or leave the module out with plan.without(...). If it "
            "loops over the sequence, calibrate with operators=False."
        )

    def step(self, name: str | None) -> None:
        """Records a step such as "add()", or with None, that the forward has returned.

        Raises PathError if no calibrated path goes on that way.
        """
        # A step inside a checkpointed region would run again in backward, where no replay is on.
        self.is_recomputed |= _checkpoint_region() != self.checkpointing_at_start
        position = len(self.taken)
        # What each path that is still possible does next. None is for one that ends here.
        next_steps = [path[position] if position < len(path) else None for path in self.paths]
        if name not in next_steps:
            raise self._path_error(name, next_steps)
        self.paths = [
            path for path, step in zip(self.paths, next_steps, strict=True) if step == name
        ]
        self.taken.append(name or "")  # "" is the return.

    def refuse_gradient(self, grad: Tensor) -> None:
        """Raises PathError. It is the gradient hook on the outputs of a run that is recomputed."""
        raise PathError(
            f"{shown(self.script.module)} checkpoints a part of its forward that has quantized "
            "operators, which the recomputation would leave out. Checkpoint a whole "
            "module, or calibrate with operators=False."
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Quantizes the calls that the script names, unless a child makes them."""
        kwargs = kwargs or {}
        is_in_child = self.depth != 0
        call = None if is_in_child else as_call(func, args, kwargs)
        if call is None:  # It is a child's call, or one that cannot be quantized.
            return func(*args, **kwargs)
        step = f"{call.operator.kind}()"
        if step not in self.script.steps:
            return func(*args, **kwargs)

        earlier_calls = self.taken.count(step)
        # The first add in the module "block" is "block:add#0".
        name = operator_name(self.script.module, call.operator.kind, earlier_calls)
        self.step(step)  # It raises if no calibrated path has this step here.
        # The script has an entry only for the calls that the plan quantizes.
        entry, first_row = self.script.operators.get(name, (None, 0))
        # An input that was constant in calibration, such as a mask, has no useful range.
        if entry is None or entry.has_constant_input:
            return func(*args, **kwargs)
        assert self.scales is not None
        # The module's table of scales has a row for each input, and this call's start here.
        return run_quantized(call, entry, self.scales[first_row:])


def _innermost_replay() -> _Replay | None:
    """Returns the replay of the innermost scripted module that is running, or None."""
    replays = [mode for mode in function_mode_stack() if isinstance(mode, _Replay)]
    return replays[-1] if replays else None


class Step:
    """Forward hooks that tell the running replay when a child module's call begins and ends.

    The replay leaves alone the functional calls in between, which are the child's.
    """

    def enter(self, module: nn.Module, args: Args) -> None:
        if (replay := _innermost_replay()) is not None:
            replay.depth += 1

    def leave(self, module: nn.Module, args: Args, output: object) -> None:
        if (replay := _innermost_replay()) is not None:
            replay.depth -= 1

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, always_call=True)

    @staticmethod
    def detach(module: nn.Module) -> None:
        def is_ours(hook: object) -> bool:
            return isinstance(getattr(hook, "__self__", None), Step)

        remove_forward_hooks(module, is_ours)


class Scripted(Derived, ModuleWithStorageHooks):
    """A module whose own forward runs under a replay."""

    _dtype_bridge_script: Script

    @classmethod
    def _dtype_bridge_members(cls, base: type[nn.Module], *details: str) -> dict[str, Any]:
        """Returns a forward that runs the base's under a replay, and how to copy an fx module.

        They become the members of the class that is derived from `base`, the module's class so far.
        `details` is not used.
        """

        # Callers such as transformers' generate read the signature.
        @functools.wraps(base.forward)
        def forward(self: Scripted, *args: Any, **kwargs: Any) -> Any:
            if SCRIPT not in vars(self):  # `type(module)()` makes an instance with no script.
                return base.forward(self, *args, **kwargs)
            replay = _Replay(self._dtype_bridge_script, buffers_of(self).get(SCALES))
            with replay:
                output = base.forward(self, *args, **kwargs)
            replay.step(None)  # It raises unless a calibrated path ends here.
            if replay.is_recomputed:  # The output is right, but a backward pass has to raise.
                for y in tree_leaves(output):
                    if isinstance(y, Tensor) and y.grad_fn is not None:
                        y.register_hook(replay.refuse_gradient)
            return output

        if issubclass(base, fx.GraphModule):
            # With no `__deepcopy__`, deepcopy uses `__reduce_ex__` too.
            return {"forward": forward, "__deepcopy__": None, "__reduce_ex__": _reduce_traced}
        return {"forward": forward}

    def _dtype_bridge_transform(self, function: Transform, recurse: bool) -> None:
        """Applies `to`, `half` or their kin, which move the scales but do not cast them."""
        scales = buffers_of(self).get(SCALES)

        def spare(tensor: Tensor) -> Tensor:
            return moved_only(tensor, function) if tensor is scales else function(tensor)

        super()._dtype_bridge_transform(spare, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if SCRIPT not in state and isinstance(state.get("_script"), Script):  # Version 1.
            state[SCRIPT] = state.pop("_script")
        super().__setstate__(state)


def scripted(module: nn.Module, script: Script, scales: Tensor | None) -> nn.Module:
    """Makes the module's forward run under this script. Pickles name this function."""
    set_class(module, derived(Scripted, type(module)))
    vars(module)[SCRIPT] = script
    if scales is not None:
        module.register_buffer(SCALES, scales)
    return module


def _reduce_traced(module: Scripted, protocol: int) -> tuple[Any, ...]:
    """Pickles or copies a torch.fx module as a plain one that is then scripted anew.

    Such a module makes a new class whenever it is copied.
    """
    plain = shallow_copy(module, original_class(module))
    script = vars(plain).pop(SCRIPT)
    scales = buffers_of(plain).pop(SCALES, None)
    return scripted, (plain, script, scales)
