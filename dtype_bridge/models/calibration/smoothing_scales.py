"""Finds where a scale for each channel can be folded, and which scales even out the inputs.

A source is a norm or a linear layer. It can be smoothed if all that its output reaches is linear
layers, by way of operations through which a channel's scale passes unchanged.
"""

import contextlib
import typing
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dtype_bridge._compat.torch import parameters_of, tree_leaves
from dtype_bridge.models.calibration.batches import Batches, evaluating, real_rows
from dtype_bridge.models.layers.kinds import is_stock, kind_of
from dtype_bridge.models.layers.smoothing import Smoothing
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.subclasses import shallow_copy
from dtype_bridge.plumbing.module_names import joined
from dtype_bridge.plumbing.progress import progress

# f(x * s) = f(x) * s for each of these, if s is positive and the last axis keeps its size.
_KEEPS_SCALE = {"to", "type_as", "float", "contiguous", "view", "reshape", "dropout", "relu"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_QUERIES = {"__get__", "__len__", "dim", "size", "numel", "is_contiguous", "is_floating_point"}
_MAX_SCALE = 64.0  # And its inverse. More could take a float16 tensor out of its range.


def _tensors(tree: object) -> list[Tensor]:
    leaves = tree_leaves(dict(tree) if isinstance(tree, Mapping) else tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _is_linear(survey: Survey, name: str) -> bool:
    entry = survey.layers.get(name)
    if entry is None or entry.reason or len(entry.shape) != 2:
        return False
    layer = survey.layer(name)
    kind = kind_of(layer)
    return kind is not None and kind.takes_inputs and is_stock(type(layer))


def _is_norm(module: nn.Module) -> bool:
    weight = parameters_of(module).get("weight")
    return "Norm" in type(module).__name__ and weight is not None and weight.dim() == 1


def _weight_offset(norm: nn.Module, args: tuple[Any, ...], y: Tensor) -> float | None:
    """Returns c if the norm multiplies its last axis by weight + c. Gemma's c is 1."""
    weight = typing.cast(Tensor, norm.weight)
    if len(args) != 1 or y.shape[-1:] != weight.shape:
        return None
    factor = 2.0 ** (torch.arange(len(weight), device=weight.device) % 3)
    for offset in 0.0, 1.0:
        trial = shallow_copy(norm)
        parameters = typing.cast(dict[str, Tensor | None], parameters_of(trial))
        parameters["weight"] = ((weight + offset) * factor - offset).to(weight.dtype)
        if (bias := parameters.get("bias")) is not None:
            parameters["bias"] = (bias * factor).to(bias.dtype)
        expected = y.float() * factor
        if (trial.forward(*args) - expected).norm() < 0.02 * expected.norm():
            return offset
    return None


class _Flow(TorchFunctionMode):
    """Follows each source's output, and sums the squares of each linear layer's inputs."""

    def __init__(self, survey: Survey, through_products: bool) -> None:
        super().__init__()
        self.survey = survey
        self.through_products = through_products
        self.linears = {name for name in survey.layers if _is_linear(survey, name)}
        norms = {names[0] for module, names in survey.aliases.items() if _is_norm(module)}
        self.watched = self.linears | norms
        self.owners = {
            id(parameter): name
            for name in self.watched
            for parameter in survey.modules[name].parameters(recurse=False)
        }
        self.source_of = WeakIdKeyDictionary()  # A tensor -> the source whose scale it would have.
        self.sources: dict[str, set[str | None]] = defaultdict(set)  # Of each layer's input.
        self.escaped: set[str] = set()  # Sources whose output something else used.
        self.read: set[str] = set()  # Modules whose parameters something else used.
        self.offsets: dict[str, float | None] = {}  # Of each norm.
        self.squares: dict[str, Tensor] = {}
        self.batch: object = None
        self.depth = 0  # Of the calls of watched modules, whose inner workings are known.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in self.watched:
                module = self.survey.modules[name]
                enter = module.register_forward_pre_hook(self._enter, with_kwargs=True)
                stack.enter_context(enter)
                stack.enter_context(module.register_forward_hook(self._leave, prepend=True))
            with self:
                yield

    def escape(self, tensors: list[Tensor]) -> None:
        self.escaped.update(self.source_of[x] for x in tensors if x in self.source_of)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.depth += 1
        name, inputs = self.survey.aliases[module][0], _tensors((args, kwargs))
        if name not in self.linears:
            self.escape(inputs)
            return
        self.sources[name].add(self.source_of.get(inputs[0]))
        squares = real_rows(inputs[0], self.batch).float().square().sum(0)
        self.squares[name] = self.squares.get(name, 0) + squares

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        name = self.survey.aliases[module][0]
        if isinstance(output, Tensor):
            if name not in self.linears and name not in self.offsets:
                self.offsets[name] = _weight_offset(module, args, output)
            self.source_of[output] = name
        self.depth -= 1

    def _carrier(self, function: str, inputs: list[Tensor], output: object) -> Tensor | None:
        """Returns the input whose scale the output would have, if there is one."""
        candidates = []
        if function in _KEEPS_SCALE:
            candidates = inputs[:1]
        elif function in _PRODUCTS and self.through_products and inputs[0] is not inputs[-1]:
            candidates = inputs[::-1]
        for x in candidates:
            keeps_channels = isinstance(output, Tensor) and output.shape[-1:] == x.shape[-1:]
            if keeps_channels and x in self.source_of:
                return x
        return None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **kwargs or {})
        inputs, function = _tensors((args, kwargs)), getattr(func, "__name__", "")
        if self.depth or not inputs or (function in _QUERIES and not _tensors(output)):
            return output
        self.read.update(self.owners[id(x)] for x in inputs if id(x) in self.owners)
        carrier = self._carrier(function, inputs, output)
        self.escape([x for x in inputs if x is not carrier])
        if carrier is not None:
            self.source_of[output] = self.source_of[carrier]
        return output


def _parameter_names(survey: Survey, module: str) -> list[str]:
    own = survey.modules[module].named_parameters(recurse=False)
    return [joined(module, name) for name, _ in own]


def _readers_by_source(flows: list[tuple[Any, ...]], frozen: set[str]) -> dict[str, list[str]]:
    """From each rank's `sources` and `escaped`, returns the layers that a sound source feeds."""
    sources: dict[str, set[str | None]] = defaultdict(set)
    unsound = set(frozen)
    for rank_sources, escaped in flows:
        unsound |= escaped
        for layer, seen in rank_sources.items():
            sources[layer] |= seen
    readers = defaultdict(list)
    for layer, seen in sources.items():
        for source in seen - {None}:
            assert source is not None
            readers[source].append(layer)
            if len(seen) > 1 or layer in frozen:
                unsound.add(source)
    return {source: layers for source, layers in readers.items() if source not in unsound}


def _balancing_scale(survey: Survey, readers: list[str], input_squares: Tensor) -> Tensor:
    """Returns the scale that gives each channel's inputs and weights the same mean square."""
    weight_squares = torch.zeros_like(input_squares)
    for name in readers:
        weight = typing.cast(Tensor, survey.layer(name).weight)
        weight_squares += (
            weight.float().square().sum(survey.layers[name].out_axes).to(input_squares)
        )
    logarithm = (input_squares / weight_squares).log() / 4
    is_measured = logarithm.isfinite()
    centered = logarithm - logarithm[is_measured].mean()
    return centered.masked_fill(~is_measured, 0).exp().clamp(1 / _MAX_SCALE, _MAX_SCALE)


def _norm_weight(weight: Tensor, offset: float, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a norm's new weight, which bfloat16 holds exactly, and the scale that it gives."""
    gain = weight.float() + offset
    new_weight = (gain / scale - offset).bfloat16().float()
    actual_scale = gain / (new_weight + offset)
    is_usable = actual_scale.isfinite() & (actual_scale > 0) & (new_weight.half() == new_weight)
    return torch.where(is_usable, new_weight, weight), torch.where(is_usable, actual_scale, 1)


def find_smoothing(
    survey: Survey,
    layers: Mapping[str, LayerPlan],
    batches: Batches,
    fixed: Collection[str] = (),
    through_products: bool = True,
) -> Smoothing:
    """Runs the batches once, and returns the smoothing for these layers. Nothing is changed.

    `fixed` names the parameters that have to stay as they are.
    """
    flow = _Flow(survey, through_products)
    with evaluating(survey.model), progress("Smoothing", batches.steps(1)) as advance:
        for batch in batches:
            flow.batch = batch
            with flow.watching():
                output = batches.run(survey.model, batch)
            flow.escape(_tensors(output))
            advance()

    frozen = set().union(*batches.gathered(flow.read))
    # An adapter that is inactive now reads the same input, unseen.
    frozen |= {name for name in flow.linears if name.endswith("base_layer")}
    for offsets in batches.gathered(flow.offsets):
        frozen.update(name for name, offset in offsets.items() if offset is None)
        flow.offsets |= offsets
    for key, module in flow.owners.items():
        is_fixed = any(name in fixed for name in _parameter_names(survey, module))
        if is_fixed or len(survey.holders[key]) > 1:
            frozen.add(module)
    squares_by_rank = batches.gathered({name: total.cpu() for name, total in flow.squares.items()})
    flows = batches.gathered((dict(flow.sources), flow.escaped))

    smoothing = Smoothing()
    for source, readers in _readers_by_source(flows, frozen).items():
        if not any(name in layers and layers[name].is_quantized for name in readers):
            continue
        module = survey.modules[source]
        weight = typing.cast(Tensor, module.weight).detach()
        squares = [of_rank[readers[0]] for of_rank in squares_by_rank if readers[0] in of_rank]
        with torch.no_grad():
            scale = _balancing_scale(survey, readers, torch.stack(squares).sum(0).to(weight.device))
        if (offset := flow.offsets.get(source)) is not None:
            new_weight, scale = _norm_weight(weight, offset, scale)
            smoothing.replacements[joined(source, "weight")] = new_weight
        else:
            smoothing.multiply(
                joined(source, "weight"), 1 / scale.unsqueeze(survey.layers[source].in_axis)
            )
        if parameters_of(module).get("bias") is not None:
            smoothing.multiply(joined(source, "bias"), 1 / scale)
        for name in readers:
            smoothing.input_scales[name] = scale
            smoothing.multiply(
                joined(name, "weight"), scale.unsqueeze(survey.layers[name].out_axes[0])
            )
    return smoothing
