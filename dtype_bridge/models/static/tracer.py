"""Watches real runs of a model: which module calls what, and where each result goes."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dtype_bridge._compat.torch import forward_hooks_of, forward_pre_hooks_of, tree_leaves
from dtype_bridge.models.calibration.batches import inputs_of
from dtype_bridge.models.calibration.observers import Observer
from dtype_bridge.models.plans.entries import LayerPlan, operator_name
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.runtime.installation import by_module
from dtype_bridge.models.static.functions import OPERATORS, Args, Kwargs, TracedCall, as_call

# These read a tensor's metadata and not its values.
_QUERIES = {
    "__get__", "__len__", "dim", "ndimension", "size", "numel", "nelement", "stride",
    "is_contiguous", "is_floating_point", "is_complex", "element_size",
}  # fmt: skip
_FUSIBLE = {"relu": nn.ReLU.forward, "batch_norm": nn.BatchNorm2d.forward}


class FusibleUse(NamedTuple):
    """A use of a result that could be fused into the layer or operator that made it."""

    kind: str  # "relu" or "batch_norm".
    step: str


Use = FusibleUse | None  # None is any other use.


@dataclass
class Trace:
    """What the calibration runs showed, by the name of a layer, norm, operator or module."""

    batches: int = 0
    inputs: dict[str, list[Observer]] = field(default_factory=dict)
    # Whether an operator's inputs made it worth quantizing, over all its calls.
    worthwhile: dict[str, set[bool]] = field(default_factory=lambda: defaultdict(set))
    # The only use of a result, over all calls.
    uses: dict[str, set[Use]] = field(default_factory=lambda: defaultdict(set))
    # What made a batch norm's input.
    sources: dict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    # The sequences of steps that a module's forward took.
    paths: dict[str, set[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(set))

    def merge(self, other: "Trace") -> None:
        self.batches += other.batches
        for name, observers in other.inputs.items():
            if name not in self.inputs:
                self.inputs[name] = observers
                continue
            for ours, theirs in zip(self.inputs[name], observers, strict=True):
                ours.merge(theirs)
        for part in ("worthwhile", "uses", "sources", "paths"):
            for name, seen in getattr(other, part).items():
                getattr(self, part)[name] |= seen


@dataclass(eq=False)
class _Frame:
    """A call of a module that has not returned yet."""

    name: str
    module: nn.Module
    steps: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Result:
    """The output of a layer, norm or operator, and what was done with it."""

    name: str
    caller: _Frame | None
    uses: list[Use] = field(default_factory=list)


class Watcher(TorchFunctionMode):
    """Calls an `on_` method for each layer and operator, named as in a converted model."""

    def __init__(self, survey: Survey, layers: dict[str, LayerPlan]) -> None:
        super().__init__()
        self.survey = survey
        self.layer_modules = {entry.module for entry in survey.layers.values()}
        self.layers = by_module(layers)
        self.frames: list[_Frame] = []
        self.is_paused = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self.survey.aliases:
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(
                    module.register_forward_hook(self._leave, with_kwargs=True, always_call=True)
                )
            with self:
                yield

    def _enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not self.is_paused:
            name = self.survey.aliases[module][0]
            if self.frames:
                self.frames[-1].steps.append(name)
            self.frames.append(_Frame(name, module))

    def _leave(self, module: nn.Module, args: Args, kwargs: Kwargs, output: object = None) -> None:
        if self.is_paused or not self.frames or self.frames[-1].module is not module:
            return
        frame = self.frames.pop()
        self.is_paused = True  # What the `on_` methods run is no part of the model.
        try:
            self.on_return(frame)
            if frame.name in self.layers and output is not None:
                self.on_layer(frame.name, module, args, kwargs, output)
        finally:
            self.is_paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        if not self.frames or self.frames[-1].name in self.layer_modules:
            return self.on_other(func, args, kwargs)
        call = as_call(func, args, kwargs)
        if call is None:
            return self.on_other(func, args, kwargs)
        frame = self.frames[-1]
        step = f"{call.operator.kind}()"
        name = operator_name(frame.name, call.operator.kind, frame.steps.count(step))
        frame.steps.append(step)
        return self.on_operator(name, call, args, kwargs)

    def on_return(self, frame: _Frame) -> None:
        pass

    def on_layer(
        self, module: str, layer: nn.Module, args: Args, kwargs: Kwargs, output: object
    ) -> None:
        raise NotImplementedError

    def on_operator(self, name: str, call: TracedCall, args: Args, kwargs: Kwargs) -> Tensor:
        raise NotImplementedError

    def on_other(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Tracer(Watcher):
    """Records the Trace of a model's runs."""

    def __init__(
        self, survey: Survey, layers: dict[str, LayerPlan], percentile: float | None
    ) -> None:
        super().__init__(survey, layers)
        self.percentile = percentile
        self.trace = Trace()
        self.hooked = {module for module in survey.aliases if forward_hooks_of(module)}
        self.results: list[_Result] = []
        self.live = WeakIdKeyDictionary()  # tensor -> _Result
        self.quantized = WeakIdKeyDictionary()  # The tensors that an 8-bit network holds in 8 bits.

    def _enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not self.frames:
            self._mark_quantized(_tensors((args, kwargs)))
        super()._enter(module, args, kwargs)

    def _mark_quantized(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            self.quantized[x] = True

    def _observe(self, name: str, inputs: list[list[Tensor]]) -> None:
        observers = self.trace.inputs.setdefault(name, [Observer(self.percentile) for _ in inputs])
        for observer, shared in zip(observers, inputs, strict=True):
            for x in shared:
                observer.observe(x)

    def _record_result(self, tensor: Tensor, name: str, caller: _Frame | None) -> None:
        self.results.append(_Result(name, caller))
        self.live[tensor] = self.results[-1]

    def _record_use(
        self, tensors: list[Tensor], use: Use = None, caller: _Frame | None = None
    ) -> None:
        for x in tensors:
            if (result := self.live.get(x)) is not None:
                result.uses.append(use if caller and caller is result.caller else None)

    def on_return(self, frame: _Frame) -> None:
        self.trace.paths[frame.name].add(tuple(frame.steps))

    def on_layer(
        self, module: str, layer: nn.Module, args: Args, kwargs: Kwargs, output: object
    ) -> None:
        weight_inputs = inputs_of(layer, args, kwargs)
        for name in self.layers[module]:
            weight = self.survey.layers[name].weight
            inputs = [weight_inputs[weight].x] if weight in weight_inputs else []
            self._observe(name, [inputs])
        if name != module or not isinstance(output, Tensor):  # Experts, and other kinds of layer.
            return
        self._mark_quantized([*inputs, output])
        # A convolution of one unbatched sample has its channels where a norm does not look.
        is_batched = len(self.survey.layers[name].shape) in (2, output.dim())
        can_fuse = self.frames and is_batched and layer not in self.hooked
        self._record_result(output, name, caller=self.frames[-1] if can_fuse else None)

    def _is_worth_quantizing(self, needs: str | None, inputs: list[Tensor]) -> bool:
        if needs == "none":
            return True
        if needs == "any":
            return any(x in self.quantized or isinstance(x, nn.Parameter) for x in inputs)
        return all(x in self.quantized for x in inputs)

    def on_operator(self, name: str, call: TracedCall, args: Args, kwargs: Kwargs) -> Tensor:
        inputs = [x for shared in call.inputs() for x in shared]
        self._observe(name, call.inputs())
        worthwhile = self._is_worth_quantizing(call.operator.needs, inputs)
        self.trace.worthwhile[name].add(worthwhile)
        self._record_use(_tensors((args, kwargs)))
        output = call.function(*args, **kwargs)
        self._record_result(output, name, self.frames[-1])
        self.quantized.pop(output, None)
        if worthwhile:
            self._mark_quantized([*inputs, output])
        return output

    def on_other(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        output = func(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(output)
        if not outputs and getattr(func, "__name__", "") in _QUERIES:
            return output
        operator = OPERATORS.get(func)
        use, caller = self._fusible(operator.kind) if operator else (None, None)
        source = self.live.get(inputs[0]) if inputs else None
        self._record_use(inputs[:1], use, caller)
        self._record_use(inputs[1:])
        if operator is not None and inputs and inputs[0] in self.quantized:
            self._mark_quantized(outputs)
        if use is not None:
            for y in outputs:  # A relu in place leaves nothing to escape.
                self.live.pop(y, None)
            if use.kind == "batch_norm":
                self.trace.sources[use.step].add(None if source is None else source.name)
                self._record_result(output, use.step, caller)
        return output

    def _fusible(self, kind: str) -> tuple[Use, _Frame | None]:
        """Returns the use that a call makes of its input, and the frame whose step it is.

        A relu or a norm may be a module of its own, and is then a step of that module's caller.
        """
        if kind not in _FUSIBLE or not self.frames:
            return None, None
        frame = self.frames[-1]
        if type(frame.module).forward is _FUSIBLE[kind]:
            pre_hooks = forward_pre_hooks_of(frame.module)  # One of them is ours.
            has_user_hooks = frame.module in self.hooked or len(pre_hooks) != 1
            caller = self.frames[-2] if len(self.frames) > 1 and not has_user_hooks else None
            return FusibleUse(kind, frame.name), caller
        if kind != "relu":
            return None, None
        frame.steps.append("relu()")
        return FusibleUse(kind, "relu()"), frame

    def end_batch(self) -> None:
        """Records the only use of each result of this batch.

        Call it while the model's output is alive: what still lives then has left the model.
        """
        escaped = set(self.live.values())
        for result in self.results:
            has_one_use = len(result.uses) == 1 and result not in escaped
            self.trace.uses[result.name].add(result.uses[0] if has_one_use else None)
        self.results.clear()
        self.live.clear()
        self.trace.batches += 1
