"""Watches real runs of a model: which module calls what, and with which inputs."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dtype_bridge._compat.torch import tree_leaves
from dtype_bridge.models.calibration.batches import inputs_of, without_padding
from dtype_bridge.models.calibration.value_range import ValueRange
from dtype_bridge.models.layers.activations import rotated
from dtype_bridge.models.layers.installation import by_module
from dtype_bridge.models.layers.kinds import Convolution
from dtype_bridge.models.layers.storage import held
from dtype_bridge.models.plans.entries import ConvolutionCall, LayerPlan, operator_name
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.static.functions import OPERATORS, Args, Kwargs, TracedCall, as_call

_FOLLOWERS = {"relu": nn.ReLU.forward, "batch_norm": nn.BatchNorm2d.forward}
_CASTS = {"to", "float", "type_as"}
_SOFTMAXES = {"softmax", "log_softmax", "scaled_dot_product_attention"}


@dataclass
class Trace:
    """What the calibration runs showed, by the name of a layer, norm, operator or module."""

    batches: int = 0
    inputs: dict[str, list[ValueRange]] = field(default_factory=dict)
    # Whether an operator's inputs made it worth quantizing, over all its calls.
    worthwhile: dict[str, set[bool]] = field(default_factory=lambda: defaultdict(set))
    # The relus and batch norms that took a result as it was, by that result's maker and their kind.
    followers: dict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))
    masks: set[str] = field(default_factory=set)  # The adds whose sum went into a softmax.
    read_weights: set[str] = field(default_factory=set)  # Those that a function was given.
    convolutions: dict[str, ConvolutionCall] = field(default_factory=dict)
    # The sequences of steps that a module's forward took.
    paths: dict[str, set[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(set))

    def note_convolution(self, name: str, call: ConvolutionCall) -> None:
        calls = self.convolutions.get(name, call), call
        self.convolutions[name] = max(calls, key=lambda each: math.prod(each.input_shape))

    def merge(self, other: "Trace") -> None:
        for name, call in other.convolutions.items():
            self.note_convolution(name, call)
        self.batches += other.batches
        self.masks |= other.masks
        self.read_weights |= other.read_weights
        for name, observers in other.inputs.items():
            if name not in self.inputs:
                self.inputs[name] = observers
                continue
            for ours, theirs in zip(self.inputs[name], observers, strict=True):
                ours.merge(theirs)
        for part in ("worthwhile", "followers", "paths"):
            for name, seen in getattr(other, part).items():
                getattr(self, part)[name] |= seen


@dataclass(eq=False)
class _Frame:
    """A call of a module that has not returned yet."""

    name: str
    module: nn.Module
    steps: list[str] = field(default_factory=list)


class Watcher(TorchFunctionMode):
    """Calls an `on_` method for each layer and operator, named as in a converted model."""

    def __init__(self, survey: Survey, layers: dict[str, LayerPlan]) -> None:
        super().__init__()
        self.survey = survey
        self.layer_modules = {entry.module for entry in survey.layers.values()}
        self.entries = layers
        self.layers = by_module(layers)
        self.frames: list[_Frame] = []
        self.is_paused = False
        self.batch: object = None

    @contextlib.contextmanager
    def watching(self, batch: object) -> Iterator[None]:
        self.batch = batch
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
            self.frames.append(_Frame(self.survey.aliases[module][0], module))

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


def _call_of(layer: Convolution, x: Tensor) -> ConvolutionCall:
    return ConvolutionCall(
        input_shape=tuple(x.shape),
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
        groups=layer.groups,
        output_padding=layer.output_padding if layer.transposed else None,
    )


class Tracer(Watcher):
    """Records the Trace of a model's runs."""

    def __init__(
        self, survey: Survey, layers: dict[str, LayerPlan], percentile: float | None
    ) -> None:
        super().__init__(survey, layers)
        self.percentile = percentile
        self.trace = Trace()
        self.weights = {
            id(held(survey.layer(name), entry.weight)): name for name, entry in layers.items()
        }
        self.makers = WeakIdKeyDictionary()  # A result -> the layer, norm or operator that made it.
        self.sums = WeakIdKeyDictionary()  # A tensor -> the adds that it is the sum of.
        self.quantized = WeakIdKeyDictionary()  # The tensors that an 8-bit network holds in 8 bits.

    def _enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not self.frames:
            self._mark_quantized(_tensors((args, kwargs)))
        super()._enter(module, args, kwargs)

    def _mark_quantized(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            self.quantized[x] = True

    def _observe(self, name: str, inputs: list[list[Tensor]]) -> None:
        observers = self.trace.inputs.setdefault(
            name, [ValueRange(self.percentile) for _ in inputs]
        )
        for observer, shared in zip(observers, inputs, strict=True):
            for x in shared:
                observer.observe(without_padding(x, self.batch))

    def _note_weights(self, tensors: list[Tensor]) -> None:
        names = [self.weights.get(id(x)) for x in tensors]
        self.trace.read_weights.update(name for name in names if name is not None)

    def on_return(self, frame: _Frame) -> None:
        self.trace.paths[frame.name].add(tuple(frame.steps))

    def on_layer(
        self, module: str, layer: nn.Module, args: Args, kwargs: Kwargs, output: object
    ) -> None:
        weight_inputs = inputs_of(layer, args, kwargs, self.batch)
        for name in self.layers[module]:
            weight = self.survey.layers[name].weight
            inputs = [weight_inputs[weight].x] if weight in weight_inputs else []
            self._observe(name, [[rotated(x, self.entries[name].rotate) for x in inputs]])
        if name != module or not isinstance(output, Tensor):  # Experts, and other kinds of layer.
            return
        self._mark_quantized([*inputs, output])
        self.makers[output] = name
        if isinstance(layer, Convolution) and inputs:
            self.trace.note_convolution(name, _call_of(layer, inputs[0]))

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
        self._note_weights(_tensors((args, kwargs)))
        output = call.function(*args, **kwargs)
        self.makers[output] = name
        if call.operator.kind == "add":
            self.sums[output] = {name}.union(*[self.sums.get(x, ()) for x in inputs])
        self.quantized.pop(output, None)
        if worthwhile:
            self._mark_quantized([*inputs, output])
        return output

    def on_other(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        output = func(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(output)
        if not (inputs and outputs):
            return output
        self._note_weights(inputs)
        function_name, operator = getattr(func, "__name__", ""), OPERATORS.get(func)
        if function_name in _SOFTMAXES:
            scores = inputs[3:] if len(inputs) > 1 else inputs  # Attention's are after q, k and v.
            self.trace.masks.update(*[self.sums.get(x, ()) for x in scores])
        keeps_values = function_name in _CASTS or (operator and operator.kind == "shape")
        if keeps_values and inputs[0] in self.sums:
            self.sums[outputs[0]] = self.sums[inputs[0]]
        if operator is None:
            return output
        if inputs[0] in self.quantized:
            self._mark_quantized(outputs)
        if operator.kind in _FOLLOWERS and self.frames:
            self._note_follower(operator.kind, inputs[0], outputs[0])
        return output

    def _note_follower(self, kind: str, x: Tensor, y: Tensor) -> None:
        """A relu or a norm goes by its module's name, if it is a module of its own."""
        frame = self.frames[-1]
        is_module = type(frame.module).forward is _FOLLOWERS[kind]
        name = frame.name if is_module else f"{kind}()"
        if (maker := self.makers.pop(x, None)) is not None:
            self.trace.followers[maker, kind].add(name)
            if kind == "batch_norm":
                self.makers[y] = maker
