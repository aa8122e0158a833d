"""The one runner of batches. It tells its observers what the model does."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtype_bridge._compat.distributed import is_dtensor, is_managed_by_fsdp
from dtype_bridge._compat.torch import tree_leaves
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, evaluating
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.static.functions import Args, Kwargs
from dtype_bridge.models.subclasses import Derived

# Unless they return a tensor, these functions use none of their arguments' values.
QUERIES = {"__get__", "__len__", "dim", "size", "numel", "is_contiguous", "is_floating_point"}


MIN_SPARE_BYTES = 256 << 20  # The least memory that a Stage may use beside its weights.


class StopRun(Exception):
    """An observer raises it to end the run of a batch, once it has seen all that it needs."""


@dataclass(eq=False)
class ModuleCall:
    name: str  # The first of the module's names.
    module: nn.Module
    args: Args
    kwargs: Kwargs
    batch: object


class FunctionCall(NamedTuple):
    """A call of one of torch's functions. Those that it makes in turn are not seen."""

    function: Callable[..., Any]
    args: Args
    kwargs: Kwargs

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))


def tensors_in(tree: object) -> list[Tensor]:
    """Returns the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def tensors_inside(output: object) -> list[Tensor]:
    """Returns the tensors of a model's output, which may be in a dataclass or any other object.

    It does not look inside callables, such as an nn.Module, or inside imported Python modules.
    """
    tensors = []
    seen = set()
    pending = [output]
    for item in pending:  # The list grows as it is read.
        if id(item) in seen or callable(item):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple | set):
            pending += item
        elif dataclasses.is_dataclass(item):
            pending += [getattr(item, field.name, None) for field in dataclasses.fields(item)]
        elif not inspect.ismodule(item):
            pending += getattr(item, "__dict__", {}).values()
    return tensors


class Observer:
    """The base class of callbacks around each batch, module call and torch function of a run.

    The modules and functions that a callback calls itself trigger no callbacks.
    """

    modules: Collection[str] = ()  # The names of the modules whose calls it observes.
    watches_functions = False
    sees_output_first = False  # Whether it gets a module's output before the user's hooks do.

    def before_batch(self, batch: object) -> None:
        pass

    def before_module(self, call: ModuleCall) -> None:
        """Is called before each of `modules` runs. It may replace `call.args` and `call.kwargs`."""

    def after_module(self, call: ModuleCall, output: object) -> object:
        """Returns the output to go on with. It is given None if the module raised."""
        return output

    def before_function(self, call: FunctionCall) -> None:
        pass

    def after_function(self, call: FunctionCall, output: object) -> object:
        """Returns the output to go on with."""
        return output

    def after_batch(self, output: object) -> None:
        """Is called with the model's output, or with None if an observer stopped the run."""


class _Dispatcher(TorchFunctionMode):
    """The hooks and the function mode through which observers hear of a run."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        super().__init__()
        self.function_observers = [each for each in observers if each.watches_functions]
        self.batch: object = None
        self._is_observing = False  # Whether an observer's callback is running.

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        """Marks a callback as running, so that the calls that it makes trigger no callbacks."""
        self._is_observing = True
        try:
            yield
        finally:
            self._is_observing = False

    def before_module(
        self, observer: Observer, name: str, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        """Tells the observer of a module's call, and returns the arguments to go on with."""
        call = ModuleCall(name, module, args, kwargs, self.batch)
        if not self._is_observing:
            with self._observing():
                observer.before_module(call)
        return call.args, call.kwargs

    def after_module(
        self,
        observer: Observer,
        name: str,
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
        output: object = None,
    ) -> object:
        """Tells the observer of a module's output, and returns the output to go on with."""
        if self._is_observing:
            return output
        with self._observing():
            return observer.after_module(ModuleCall(name, module, args, kwargs, self.batch), output)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Runs a torch function between the observers' hooks, unless an observer called it."""
        call = FunctionCall(func, args, kwargs or {})
        if self._is_observing:
            return func(*args, **call.kwargs)
        with self._observing():
            for observer in self.function_observers:
                observer.before_function(call)
        output = func(*args, **call.kwargs)
        with self._observing():
            for observer in self.function_observers:
                output = observer.after_function(call, output)
        return output


class Runner:
    """Runs a model's batches, in eval mode."""

    def __init__(self, survey: Survey, batches: Batches) -> None:
        self.survey = survey
        self.batches = batches

    @property
    def outermost(self) -> list[str]:
        """The names of the modules whose outputs leave the model. "" is the model itself.

        The children of a ModuleDict, such as a pipeline's parts, are called directly and count too.
        """
        model = self.survey.model
        return ["", *model] if isinstance(model, nn.ModuleDict) else [""]

    @contextlib.contextmanager
    def _hooked(self, dispatcher: _Dispatcher, observer: Observer) -> Iterator[None]:
        """Tells the observer of the calls of its modules until the context ends."""
        with contextlib.ExitStack() as hooks:
            for name in observer.modules:
                module = self.survey.modules[name]
                before = functools.partial(dispatcher.before_module, observer, name)
                after = functools.partial(dispatcher.after_module, observer, name)
                # A hook's handle removes the hook when its context ends.
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(
                    module.register_forward_hook(
                        after,
                        with_kwargs=True,
                        always_call=True,  # Even if the module raises.
                        prepend=observer.sees_output_first,
                    )
                )
            yield

    def _output(self, dispatcher: _Dispatcher, batch: object) -> object:
        """Runs one batch. Returns the model's output, or None if an observer stopped the run."""
        dispatcher.batch = batch
        # As a TorchFunctionMode, the dispatcher intercepts every torch function while it is active.
        mode = dispatcher if dispatcher.function_observers else contextlib.nullcontext()
        with contextlib.suppress(StopRun), mode:
            return self.batches.run(self.survey.model, batch)
        return None

    def run(
        self,
        observers: Sequence[Observer],
        advance: Callable[[], None] = lambda: None,
        with_gradients: bool = False,
    ) -> None:
        """Runs each batch once, and calls `advance` after it. Raises if no rank had a batch.

        The observers are told of each batch, and of the modules and functions that they watch. The
        model is in eval mode, and records gradients only `with_gradients`.
        """
        dispatcher = _Dispatcher(observers)
        count = 0
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(self.survey.model))
            stack.enter_context(torch.set_grad_enabled(with_gradients))
            for observer in observers:
                stack.enter_context(self._hooked(dispatcher, observer))
            for batch in self.batches:
                for observer in observers:
                    observer.before_batch(batch)
                output = self._output(dispatcher, batch)
                for observer in observers:
                    observer.after_batch(output)
                del output  # Logits are large, so they go before the next run.
                count += 1
                advance()
        self.batches.require_some(count)


def _is_cut_by_tensor_parallelism(layer: nn.Module) -> bool:
    """Returns whether the layer runs on shards. FSDP's do not count, as it gathers them to run."""
    has_shards = any(map(is_dtensor, layer.parameters(recurse=False)))
    return has_shards and not is_managed_by_fsdp(layer)


def require_weights(survey: Survey) -> None:
    """Raises unless each layer holds the whole of its weights, with their values."""
    if any(map(_is_cut_by_tensor_parallelism, survey.aliases)):  # Its keys are the modules.
        raise ArgumentError(
            "Calibration needs whole layers, and tensor parallelism has cut the model's. Calibrate "
            "before you shard it. A converted model can be sharded."
        )
    # `places` says where each offloaded module has its tensors.
    is_on_disk = any(place.is_on_disk for place in survey.places.values())
    if is_on_disk or any(parameter.is_meta for parameter in survey.model.parameters()):
        raise ArgumentError(
            "Calibration needs real weights, and the model's are on the meta device or on disk. "
            "Calibrate before you offload it, or use checkpoints.convert, which reads block by "
            "block."
        )


def require_ordinary(survey: Survey) -> None:
    """Raises if any module of the model is converted."""
    if any(isinstance(module, Derived) for module in survey.aliases):
        raise ArgumentError("The model is converted. Calibrate the original, or restore it first.")


class Stage(NamedTuple):
    """The modules whose weights are in memory together: a whole model, or one of its blocks."""

    name: str
    runner: Runner
    modules: Collection[str]
    spare_bytes: float  # What may be held beside the weights, such as Hessians.
    before_last_pass: Callable[[], None] = lambda: None  # Is called before the batches' last run.
