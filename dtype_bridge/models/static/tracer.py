"""Watches real runs of a model: which module calls what, and with which inputs.

An operator is a functional call that can be quantized, such as `add`. A step is one such call,
written "add()", and a path is the steps of one run of a module's forward. A tensor's maker is the
layer or operator that gave it. 8-bit data is a tensor that a quantized network would hold in 8
bits, though it is floating in these runs.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtype_bridge.models.calibration.layer_inputs import inputs_of, without_padding
from dtype_bridge.models.calibration.runner import FunctionCall, ModuleCall, Observer, tensors_in
from dtype_bridge.models.calibration.value_range import ValueRange
from dtype_bridge.models.layers.kinds import Convolution
from dtype_bridge.models.plans.entries import ConvolutionCall, LayerPlan, by_module, operator_name
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.static.functions import OPERATORS, TracedCall, as_call

_FOLLOWER_FORWARDS = {"relu": nn.ReLU.forward, "batch_norm": nn.BatchNorm2d.forward}
_CASTS = {"to", "float", "type_as"}
_SOFTMAXES = {"softmax", "log_softmax", "scaled_dot_product_attention"}


@dataclass
class Trace:
    """What the calibration runs showed, by the name of a layer, norm, operator or module."""

    inputs: dict[str, list[ValueRange]] = field(default_factory=dict)  # Of each operator.
    # Whether an operator's inputs made it worth quantizing, over all its calls.
    worthwhile: dict[str, set[bool]] = field(default_factory=lambda: defaultdict(set))
    # The relus and batch norms that took a result as it was, by that result's maker and their kind.
    followers: dict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))
    masks: set[str] = field(default_factory=set)  # The adds whose sum went into a softmax.
    convolutions: dict[str, ConvolutionCall] = field(default_factory=dict)
    # The sequences of steps that a module's forward took.
    paths: dict[str, set[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(set))

    def note_convolution(self, name: str, call: ConvolutionCall) -> None:
        """Keeps the convolution's call with the largest input."""
        largest = self.convolutions.setdefault(name, call)
        if math.prod(call.input_shape) > math.prod(largest.input_shape):
            self.convolutions[name] = call

    def merge(self, other: "Trace") -> None:
        """Adds what another rank's runs showed."""
        for name, call in other.convolutions.items():
            self.note_convolution(name, call)
        self.masks |= other.masks
        for name, ranges in other.inputs.items():
            if name not in self.inputs:
                self.inputs[name] = ranges
                continue
            for ours, theirs in zip(self.inputs[name], ranges, strict=True):
                ours.merge(theirs)
        for name, worthwhile in other.worthwhile.items():
            self.worthwhile[name] |= worthwhile
        for pair, followers in other.followers.items():
            self.followers[pair] |= followers
        for name, paths in other.paths.items():
            self.paths[name] |= paths


class NamedOperator(NamedTuple):
    name: str
    call: TracedCall


@dataclass(eq=False)
class _Frame:
    """A call of a module that has not returned yet."""

    name: str
    module: nn.Module
    steps: list[str] = field(default_factory=list)


class OperatorObserver(Observer):
    """Names each functional operator as a converted model does, by the module that calls it."""

    watches_functions = True

    def __init__(self, survey: Survey, layers: Mapping[str, LayerPlan]) -> None:
        # The modules to watch: all of them, each by the first of its names.
        self.modules = [first_name for first_name, *_ in survey.aliases.values()]
        self.names_in = by_module(layers)  # A module -> the plan's names of its converted weights.
        self.frames: list[_Frame] = []
        self.batch: object = None
        self._layer_modules = {entry.module for entry in survey.layers.values()}

    def before_batch(self, batch: object) -> None:
        self.batch = batch

    def before_module(self, call: ModuleCall) -> None:
        self.frames.append(_Frame(call.name, call.module))

    def leave(self, call: ModuleCall) -> _Frame | None:
        """Pops and returns the frame of the module that has returned.

        It is None if a hook raised before the module was entered.
        """
        is_innermost = bool(self.frames) and self.frames[-1].module is call.module
        return self.frames.pop() if is_innermost else None

    def operator_of(self, call: FunctionCall) -> NamedOperator | None:
        """Counts a call as a step of its module, and returns it with its name.

        It is None if the call cannot be quantized, or if it is made within a layer or outside any
        module.
        """
        if not self.frames:  # No module is running.
            return None
        if self.frames[-1].name in self._layer_modules:  # Such as `linear` inside an nn.Linear.
            return None
        traced = as_call(call.function, call.args, call.kwargs)
        if traced is None:
            return None
        frame = self.frames[-1]
        step = f"{traced.operator.kind}()"
        # The first add in the module "block" is "block:add#0".
        name = operator_name(frame.name, traced.operator.kind, frame.steps.count(step))
        frame.steps.append(step)
        return NamedOperator(name, traced)


def _call_of(layer: Convolution, x: Tensor) -> ConvolutionCall:
    """Returns the shape of a convolution's input `x`, and the layer's geometry."""
    return ConvolutionCall(
        input_shape=tuple(x.shape),
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
        groups=layer.groups,
        output_padding=layer.output_padding if layer.transposed else None,
    )


class Tracer(OperatorObserver):
    """Records the Trace of a model's runs."""

    def __init__(
        self, survey: Survey, layers: Mapping[str, LayerPlan], percentile: float | None
    ) -> None:
        super().__init__(survey, layers)
        self.percentile = percentile
        self.trace = Trace()
        self.makers = WeakIdKeyDictionary()  # A result -> the layer, norm or operator that made it.
        self.sums = WeakIdKeyDictionary()  # A tensor -> the adds that it is the sum of.
        self.quantized = WeakIdKeyDictionary()  # The tensors that an 8-bit network holds in 8 bits.
        # The operator between `before_function` and `after_function`, or None for other functions.
        self._running: NamedOperator | None = None

    def _mark_quantized(self, tensors: list[Tensor]) -> None:
        """Notes that a quantized network would hold these tensors in 8 bits. They stay floating."""
        for x in tensors:
            self.quantized[x] = True

    def before_module(self, call: ModuleCall) -> None:
        """Enters a module. The inputs of the outermost one count as 8-bit data."""
        if not self.frames:
            self._mark_quantized(tensors_in((call.args, call.kwargs)))
        super().before_module(call)

    def after_module(self, call: ModuleCall, output: object) -> object:
        """Notes the module's path, and that a converted layer's input and output are 8-bit.

        It also notes that layer as the output's maker, and a convolution's geometry. The output is
        returned unchanged.
        """
        frame = self.leave(call)
        if frame is None:  # A hook raised before the module was entered.
            return output
        self.trace.paths[call.name].add(tuple(frame.steps))
        # A plan lists "fc.weight" as "fc". So this is true of a converted layer whose one weight
        # is called "weight", and false of experts and of unconverted modules.
        has_one_weight = self.names_in.get(call.name) == [call.name]
        if has_one_weight and isinstance(output, Tensor):
            inputs = [given.x for given in inputs_of(call).values()]
            self._mark_quantized([*inputs, output])
            self.makers[output] = call.name
            if isinstance(call.module, Convolution) and inputs:
                self.trace.note_convolution(call.name, _call_of(call.module, inputs[0]))
        return output

    def before_function(self, call: FunctionCall) -> None:
        """Observes an operator's inputs before the call, since it may write to them."""
        self._running = self.operator_of(call)
        if self._running is None:
            return
        # A list of tensors for each scale: [[a], [b]] for `a + b`, and [[a, b]] for `cat`.
        inputs = self._running.call.inputs()
        new_ranges = [ValueRange(self.percentile) for _ in inputs]  # Kept at the first call only.
        ranges = self.trace.inputs.setdefault(self._running.name, new_ranges)
        for value_range, tensors_of_one_scale in zip(ranges, inputs, strict=True):
            for x in tensors_of_one_scale:
                # The rows of padding tokens do not count towards the range.
                value_range.observe(without_padding(x, self.batch))

    def after_function(self, call: FunctionCall, output: object) -> object:
        """Notes what a function made, whether it is an operator or not, and returns the output."""
        running = self._running
        self._running = None
        if running is None:
            self._after_unquantized_function(call, output)
        else:
            self._after_operator(running, output)
        return output

    def _is_worth_quantizing(self, needs: str | None, inputs: list[Tensor]) -> bool:
        """Whether enough of an operator's inputs would be in 8 bits anyway for it to be quantized.

        `needs` says how many have to be: "none", "any" or "all". For "any", a Parameter counts too.
        """
        if needs == "none":
            return True
        if needs == "any":
            return any(x in self.quantized or isinstance(x, nn.Parameter) for x in inputs)
        return all(x in self.quantized for x in inputs)

    def _after_operator(self, running: NamedOperator, output: Any) -> None:
        """Notes whether an operator was worth quantizing, and that it made this output.

        If it was worth it, its inputs and its output count as 8-bit data from now on.
        """
        name, call = running
        inputs = [x for shared in call.inputs() for x in shared]
        worthwhile = self._is_worth_quantizing(call.operator.needs, inputs)
        self.trace.worthwhile[name].add(worthwhile)
        self.makers[output] = name
        if call.operator.kind == "add":
            # The output is the sum of this add, and of those that made its inputs.
            adds = {name}
            for x in inputs:
                adds.update(self.sums.get(x, ()))
            self.sums[output] = adds
        self.quantized.pop(output, None)  # In place, the output is an input and may be marked.
        if worthwhile:
            self._mark_quantized([*inputs, output])

    def _note_masks(self, softmax_inputs: list[Tensor]) -> None:
        """Notes the adds whose sums go into a softmax, which is how attention masks are applied."""
        is_attention = len(softmax_inputs) > 1  # Its mask comes after q, k and v.
        scores = softmax_inputs[3:] if is_attention else softmax_inputs
        for x in scores:
            self.trace.masks.update(self.sums.get(x, ()))

    def _after_unquantized_function(self, call: FunctionCall, output: object) -> None:
        """Passes what is known of a function's first input on to its outputs, as for view or relu.

        Two things are passed on. One is which adds gave the tensor, since an add whose result
        reaches a softmax applies an attention mask. The other is whether it would be in 8 bits. A
        relu or a batch norm is also noted as following the layer or operator that gave its input.
        """
        inputs = call.inputs
        outputs = tensors_in(output)
        if not (inputs and outputs):
            return
        if call.name in _SOFTMAXES:
            self._note_masks(inputs)
        operator = OPERATORS.get(call.function)  # Its row in the table of known functions, or None.
        # A sum is still the same sum after a cast, or a change of shape such as `view`.
        changes_only_shape = operator is not None and operator.kind == "shape"
        keeps_values = call.name in _CASTS or changes_only_shape
        if keeps_values and inputs[0] in self.sums:
            self.sums[outputs[0]] = self.sums[inputs[0]]
        if operator is None:
            return
        # The functions in the table, such as relu and pooling, give 8-bit data if they take it.
        if inputs[0] in self.quantized:
            self._mark_quantized(outputs)
        if operator.kind in _FOLLOWER_FORWARDS and self.frames:
            self._note_follower(operator.kind, inputs[0], outputs[0])

    def _note_follower(self, kind: str, x: Tensor, y: Tensor) -> None:
        """Notes that a relu or a batch norm follows the layer or operator that made its input `x`.

        `kind` is "relu" or "batch_norm", and `y` is its output. If nothing is known to have made
        `x`, nothing is noted.

        An nn.ReLU or a batch norm module is noted by its name, and a functional call as "relu()".
        """
        frame = self.frames[-1]
        is_module = type(frame.module).forward is _FOLLOWER_FORWARDS[kind]
        name = frame.name if is_module else f"{kind}()"
        if (maker := self.makers.pop(x, None)) is not None:
            self.trace.followers[maker, kind].add(name)
            if kind == "batch_norm":
                # A relu after the norm then follows the same maker.
                self.makers[y] = maker
