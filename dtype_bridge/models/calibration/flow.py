"""Follows the output of each norm and linear layer, to find where a channel's scale can be folded.

Such a module is a source. It can be smoothed if all that its output reaches is linear layers, by
way of operations through which a channel's scale passes unchanged. If anything else takes the
output, the source has "escaped". A stage is the modules that are calibrated together: the whole
model, or one block. The survey lists the model's modules and weights.
"""

import typing
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.models.calibration.batches import copied
from dtype_bridge.models.calibration.layer_inputs import unpadded_rows
from dtype_bridge.models.calibration.runner import (
    QUERIES,
    FunctionCall,
    ModuleCall,
    Observer,
    Stage,
    tensors_in,
    tensors_inside,
)
from dtype_bridge.models.layers.kinds import is_known_class, kind_of
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.static.functions import Args
from dtype_bridge.models.subclasses import shallow_copy
from dtype_bridge.plumbing.module_names import parent_of

# f(x * s) = f(x) * s for each of these, if s is positive and the last axis keeps its size.
_KEEPS_SCALE = {"to", "type_as", "float", "contiguous", "view", "reshape", "dropout", "relu"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}


def _is_linear(survey: Survey, name: str) -> bool:
    """Whether the module is a stock linear layer that can be converted."""
    entry = survey.layers.get(name)  # Its `reason` is set if the weight cannot be converted.
    if entry is None or entry.reason or len(entry.shape) != 2:
        return False
    layer = survey.layer(name)
    kind = kind_of(layer)
    # `takes_inputs` rules out embeddings, and `is_known_class` a subclass with its own forward.
    return kind is not None and kind.takes_inputs and is_known_class(type(layer))


def _is_norm(module: nn.Module) -> bool:
    weight = parameters_of(module).get("weight")
    return "Norm" in type(module).__name__ and weight is not None and weight.dim() == 1


def _children_in_other_stages(stage: Stage) -> set[str]:
    """Returns the modules that are outside the stage, and whose parent is inside it.

    For the stage that holds the list "layers" but none of its blocks, they are "layers.0" and so
    on. A tensor that goes into one of them cannot be followed further.
    """
    return {
        name
        for name in stage.runner.survey.modules
        if name not in stage.modules and parent_of(name) in stage.modules
    }


def _holders_by_parameter(survey: Survey, modules: Iterable[str]) -> dict[int, list[str]]:
    """Returns those of the modules that hold each parameter, by its id()."""
    holders = defaultdict(list)
    for name in modules:
        for parameter in survey.modules[name].parameters(recurse=False):
            holders[id(parameter)].append(name)
    return holders


def _output_with(norm: nn.Module, args: Args, new_weight: Tensor) -> Tensor:
    """Returns, in float32, what a copy of the norm gives with this weight and a bias of zero."""
    trial = shallow_copy(norm)
    parameters = typing.cast(dict[str, Tensor | None], parameters_of(trial))
    parameters["weight"] = new_weight.to(typing.cast(Tensor, norm.weight).dtype)
    bias = parameters.get("bias")
    if bias is not None:  # It would not grow with the weight.
        parameters["bias"] = torch.zeros_like(bias)
    return trial.forward(*args).float()


def _weight_offset(norm: nn.Module, args: Args) -> float | None:
    """Returns c if the norm multiplies its last axis by weight + c, or else None.

    c is 0, or 1 as in Gemma. To find it, a copy of the norm is run on `args` with two weights: one
    that should multiply each channel by 1, and one that should multiply them by 1, 2, 4, 1 and so
    on. If c is right, the outputs differ by just those gains. Powers of two add no rounding.
    """
    weight = typing.cast(Tensor, norm.weight)
    gains = 2 ** (torch.arange(len(weight), device=weight.device) % 3).float()  # 1, 2, 4, 1, ...
    for offset in 0.0, 1.0:
        normalized = _output_with(norm, args, torch.ones_like(gains) - offset)  # Every gain is 1.
        # The channels have to be the last axis, and an output of zeros would match any gains.
        if normalized.shape[-1:] != weight.shape or not normalized.any():
            continue
        if torch.allclose(
            _output_with(norm, args, gains - offset), normalized * gains, rtol=0.01, atol=1e-4
        ):
            return offset
    return None


@dataclass
class Flow:
    """What the runs showed, by the names of modules."""

    # For each linear layer, the sources of its inputs. None stands for any other tensor.
    sources: dict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    input_squares: dict[str, Tensor] = field(default_factory=dict)  # Summed for each channel.
    offsets: dict[str, float | None] = field(default_factory=dict)  # Of each norm that ran.
    escaped: set[str] = field(default_factory=set)  # Sources whose output something else used.
    read: set[str] = field(default_factory=set)  # Modules whose parameters something else used.
    epsilon: float = 0.0  # Of the least precise dtype that a source gave.

    def add_squares(self, layer: str, squares: Tensor) -> None:
        self.input_squares[layer] = self.input_squares.get(layer, 0) + squares

    def merge(self, other: "Flow") -> None:
        """Adds what another rank's runs showed."""
        for layer, seen in other.sources.items():
            self.sources[layer] |= seen
        for layer, squares in other.input_squares.items():
            self.add_squares(layer, squares)
        self.offsets |= other.offsets
        self.escaped |= other.escaped
        self.read |= other.read
        self.epsilon = max(self.epsilon, other.epsilon)


class FlowObserver(Observer):
    """Records the Flow of a stage, and keeps each batch that was the first to reach a source.

    With `through_products`, a scale is followed through one factor of an elementwise product, as
    in act(gate) * up. A source's output "escapes" if anything but a linear layer consumes it, and
    that source cannot be smoothed.
    """

    watches_functions = True
    sees_output_first = True

    def __init__(self, stage: Stage, through_products: bool) -> None:
        """Watches the stage's linear layers and norms, and where a tensor can leave the stage."""
        survey = stage.runner.survey
        # `aliases` has all the names of each module. One that has several goes by the first.
        in_stage = [name for name, *_ in survey.aliases.values() if name in stage.modules]
        self.flow = Flow()
        self.check_batches: list[object] = []  # The batches that first reached a source.
        self._linears = {name for name in in_stage if _is_linear(survey, name)}
        self._norms = {name for name in in_stage if _is_norm(survey.modules[name])}
        self._outermost = stage.runner.outermost  # The modules whose outputs leave the model.
        self._in_other_stages = _children_in_other_stages(stage)
        self.modules = {*self._linears, *self._norms, *self._outermost, *self._in_other_stages}
        self._modules_holding = _holders_by_parameter(survey, [*self._linears, *self._norms])
        self._through_products = through_products
        self._source_of = WeakIdKeyDictionary()  # A tensor -> the source whose scale it would have.
        self._depth = 0  # How many calls of sources are running. Their insides are not followed.
        self._reached: set[str] = set()  # The sources that have run.
        self._new_batch: list[object] = []  # Holds this batch until it goes to `check_batches`.

    def _escape(self, tensors: Iterable[Tensor]) -> None:
        """Marks the sources of these tensors as escaped, so that they are not smoothed."""
        self.flow.escaped.update(self._source_of[x] for x in tensors if x in self._source_of)

    def _is_source(self, name: str) -> bool:
        return name in self._linears or name in self._norms

    def before_batch(self, batch: object) -> None:
        self._depth = 0
        # It may go to `check_batches` later, by when the model may have written to the original.
        self._new_batch = [copied(batch)]

    def before_module(self, call: ModuleCall) -> None:
        """Records where a module's input came from, to tell which modules can be smoothed.

        A linear layer can undo a scale on its input. So it notes the norm or linear layer that made
        that input (its source), and each channel's sum of squares, from which the scale is chosen.
        A norm or a module of another stage cannot, so the sources of its inputs are ruled out.
        """
        inputs = tensors_in((call.args, call.kwargs))
        if self._is_source(call.name):
            self._depth += 1  # The functions inside a norm or a linear layer are not followed.
        if call.name in self._linears:
            source = self._source_of.get(inputs[0])  # None if it came from anything else.
            self.flow.sources[call.name].add(source)
            rows = unpadded_rows(inputs[0], call.batch).float()  # [tokens, channels]
            self.flow.add_squares(call.name, rows.square().sum(0).cpu())
        elif call.name in self._norms or call.name in self._in_other_stages:
            self._escape(inputs)

    def _note_source(self, call: ModuleCall, output: Tensor) -> None:
        """Records that `output` came from this norm or linear layer.

        At the module's first call, the batch is added to `check_batches`, on which the smoothing is
        verified later. For a norm, it also finds the offset c in its gain of weight + c.
        """
        self._source_of[output] = call.name
        self.flow.epsilon = max(self.flow.epsilon, torch.finfo(output.dtype).eps)
        if call.name in self._reached:
            return
        self._reached.add(call.name)
        self.check_batches += self._new_batch  # It is empty if this batch was added already.
        self._new_batch = []
        if call.name in self._norms:
            has_one_input = len(call.args) == 1 and not call.kwargs
            offset = _weight_offset(call.module, call.args) if has_one_input else None
            self.flow.offsets[call.name] = offset

    def after_module(self, call: ModuleCall, output: object) -> object:
        """Starts to follow the output of a norm or a linear layer.

        If the whole model returns such an output, the module that made it cannot be smoothed.
        """
        if self._is_source(call.name):
            self._depth -= 1
            if isinstance(output, Tensor):
                self._note_source(call, output)
        if call.name in self._outermost:  # `run` may drop a part of what the model returns.
            self._escape(tensors_inside(output))
        return output

    def _scale_carrying_input(
        self, call: FunctionCall, inputs: list[Tensor], output: object
    ) -> Tensor | None:
        """Returns the input that came from a source and whose scale would pass on to the output.

        For relu(x) that is x, and for a * b it is b or else a. It is None if no input does.
        """
        is_followed_product = call.name in _PRODUCTS and self._through_products
        has_two_tensors = inputs[0] is not inputs[-1]  # x * x would square the scale.
        if call.name in _KEEPS_SCALE:
            candidates = inputs[:1]
        elif is_followed_product and has_two_tensors:
            candidates = inputs[::-1]  # The second factor is tried first.
        else:
            return None
        for x in candidates:
            keeps_channels = isinstance(output, Tensor) and output.shape[-1:] == x.shape[-1:]
            if keeps_channels and x in self._source_of:
                return x
        return None

    def after_function(self, call: FunctionCall, output: object) -> object:
        """Follows the output of a norm or a linear layer (a source) through a torch function.

        If a scale on one input would pass to the output, as in relu(x), the output gets that
        input's source. The sources of all other inputs escape: they cannot be smoothed.
        """
        is_inside_source = self._depth != 0
        if is_inside_source:
            return output
        reads_no_values = call.name in QUERIES and not tensors_in(output)  # Such as x.size().
        if reads_no_values:
            return output
        inputs = call.inputs
        for x in inputs:  # An input may be a source's parameter, used outside that source.
            self.flow.read.update(self._modules_holding.get(id(x), ()))
        carrier = self._scale_carrying_input(call, inputs, output) if inputs else None
        self._escape(x for x in inputs if x is not carrier)
        if carrier is not None:
            self._source_of[output] = self._source_of[carrier]
        return output

    def after_batch(self, output: object) -> None:
        """Rules out smoothing the modules whose outputs the run returns, as they would change."""
        self._escape(tensors_inside(output))
