"""Watches real runs of a model: which module calls what, and where each result goes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dtype_bridge._compat.torch import forward_hooks_of, forward_pre_hooks_of, tree_leaves
from dtype_bridge.models.calibration.batches import inputs_of
from dtype_bridge.models.calibration.observers import Observer
from dtype_bridge.models.plans.entries import LayerPlan, operator_name
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.runtime.installation import by_module
from dtype_bridge.models.static.functions import OPERATORS, TracedCall, as_call

# These read a tensor's description and not its values.
_QUERIES = {
    "__get__", "__len__", "dim", "ndimension", "size", "numel", "nelement", "stride",
    "is_contiguous", "is_floating_point", "is_complex", "element_size",
}  # fmt: skip
_FUSIBLE = {"relu": nn.ReLU.forward, "batch_norm": nn.BatchNorm2d.forward}

Use = tuple[str, str] | None  # "relu" or "batch_norm", and its step. None is anything else.


@dataclass
class Findings:
    """By the name of a layer, norm, operator or module."""

    batches: int = 0
    inputs: dict[str, list[Observer]] = field(default_factory=dict)
    worthwhile: dict[str, set[bool]] = field(default_factory=lambda: defaultdict(set))
    uses: dict[str, set[Use]] = field(default_factory=lambda: defaultdict(set))
    sources: dict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    paths: dict[str, set[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(set))

    def merge(self, other: "Findings") -> None:
        self.batches += other.batches
        for name, observers in other.inputs.items():
            if self.inputs.setdefault(name, observers) is not observers:
                for ours, theirs in zip(self.inputs[name], observers, strict=True):
                    ours.merge(theirs)
        for part in ("worthwhile", "uses", "sources", "paths"):
            for name, seen in getattr(other, part).items():
                getattr(self, part)[name] |= seen


@dataclass(eq=False)
class _Frame:
    name: str
    module: nn.Module
    steps: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Result:
    name: str
    caller: _Frame | None
    uses: list[Use] = field(default_factory=list)


class Watcher(TorchFunctionMode):
    """Names the calls of layers and operators as a converted model will, and hands them on."""

    def __init__(self, survey: Survey, layers: dict[str, LayerPlan]) -> None:
        super().__init__()
        self.survey = survey
        self.known = {entry.module for entry in survey.layers.values()}
        self.layers = by_module(layers)
        self.frames: list[_Frame] = []
        self.busy = False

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

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.busy:
            name = self.survey.aliases[module][0]
            if self.frames:
                self.frames[-1].steps.append(name)
            self.frames.append(_Frame(name, module))

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if self.busy or not self.frames or self.frames[-1].module is not module:
            return
        frame, self.busy = self.frames.pop(), True
        try:
            self.on_return(frame)
            if frame.name in self.layers and output is not None:
                self.on_layer(frame.name, module, args, kwargs, output)
        finally:
            self.busy = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.busy:
            return func(*args, **kwargs)
        frame = self.frames[-1] if self.frames else None
        call = as_call(func, args, kwargs) if frame and frame.name not in self.known else None
        if frame is None or call is None:
            return self.on_other(func, args, kwargs)
        step = f"{call.operator.kind}()"
        name = operator_name(frame.name, call.operator.kind, frame.steps.count(step))
        frame.steps.append(step)
        return self.on_operator(name, call, args, kwargs)

    def on_return(self, frame: _Frame) -> None:
        pass

    def on_layer(self, module: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        raise NotImplementedError

    def on_operator(self, name: str, call: TracedCall, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def on_other(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Tracer(Watcher):
    """Gathers the Findings."""

    def __init__(
        self, survey: Survey, layers: dict[str, LayerPlan], percentile: float | None
    ) -> None:
        super().__init__(survey, layers)
        self.percentile = percentile
        self.findings = Findings()
        self.hooked = {module for module in survey.aliases if forward_hooks_of(module)}
        self.results: list[_Result] = []
        self.live = WeakIdKeyDictionary()  # tensor -> _Result
        self.narrow = WeakIdKeyDictionary()  # The tensors that an 8-bit network holds in 8 bits.

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.frames:
            self._mark_narrow(_tensors((args, kwargs)))
        super()._enter(module, args, kwargs)

    def _mark_narrow(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            self.narrow[x] = True

    def _observe(self, name: str, inputs: list[list[Tensor]]) -> None:
        observers = self.findings.inputs.setdefault(
            name, [Observer(self.percentile) for _ in inputs]
        )
        for observer, shared in zip(observers, inputs, strict=True):
            for x in shared:
                observer.observe(x)

    def _made(self, tensor: Tensor, name: str, caller: _Frame | None) -> None:
        self.results.append(_Result(name, caller))
        self.live[tensor] = self.results[-1]

    def _used(self, tensors: list[Tensor], use: Use = None, caller: _Frame | None = None) -> None:
        for x in tensors:
            if (result := self.live.get(x)) is not None:
                result.uses.append(use if caller and caller is result.caller else None)

    def on_return(self, frame: _Frame) -> None:
        self.findings.paths[frame.name].add(tuple(frame.steps))

    def on_layer(self, module: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        found = inputs_of(layer, args, kwargs)
        for name in self.layers[module]:
            inputs = list(found.get(self.survey.layers[name].weight, ())[:1])
            self._observe(name, [inputs])
        if name != module or not isinstance(output, Tensor):  # Experts, and other kinds of layer.
            return
        self._mark_narrow([*inputs, output])
        # A convolution of one unbatched sample has its channels where a norm does not look.
        batched = len(self.survey.layers[name].shape) in (2, output.dim())
        self._made(
            output,
            name,
            self.frames[-1] if self.frames and batched and layer not in self.hooked else None,
        )

    def on_operator(self, name: str, call: TracedCall, args: Any, kwargs: Any) -> Any:
        inputs, needs = [x for shared in call.inputs() for x in shared], call.operator.needs
        self._observe(name, call.inputs())
        narrow = [
            x in self.narrow or (needs == "any" and isinstance(x, nn.Parameter)) for x in inputs
        ]
        worthwhile = needs == "none" or (any if needs == "any" else all)(narrow)
        self.findings.worthwhile[name].add(worthwhile)
        self._used(_tensors((args, kwargs)))
        output = call.function(*args, **kwargs)
        self._made(output, name, self.frames[-1])
        self.narrow.pop(output, None)
        self._mark_narrow([*inputs, output] * worthwhile)
        return output

    def on_other(self, func: Any, args: Any, kwargs: Any) -> Any:
        output = func(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(output)
        if not outputs and getattr(func, "__name__", "") in _QUERIES:
            return output
        operator = OPERATORS.get(func)
        use, caller = self._fusible(operator.kind) if operator else (None, None)
        source = self.live.get(inputs[0]) if inputs else None
        self._used(inputs[:1], use, caller)
        self._used(inputs[1:])
        passes = operator is not None and bool(inputs) and inputs[0] in self.narrow
        for y in outputs:
            if use:  # A relu in place leaves nothing to escape.
                self.live.pop(y, None)
        self._mark_narrow(outputs * passes)
        if use and use[0] == "batch_norm":
            self.findings.sources[use[1]].add(source and source.name)
            self._made(output, use[1], caller)
        return output

    def _fusible(self, kind: str) -> tuple[Use, _Frame | None]:
        """The use that a call is, and whose step: a relu or a norm may be a module of its own."""
        if kind not in _FUSIBLE or not self.frames:
            return None, None
        frame = self.frames[-1]
        if type(frame.module).forward is _FUSIBLE[kind]:
            plain = frame.module not in self.hooked and len(forward_pre_hooks_of(frame.module)) == 1
            return (kind, frame.name), self.frames[-2] if plain and len(self.frames) > 1 else None
        if kind != "relu":
            return None, None
        frame.steps.append("relu()")
        return (kind, "relu()"), frame

    def end_batch(self) -> None:
        """Called while the model's output is alive: what still lives then has left the model."""
        escaped = set(self.live.values())
        for result in self.results:
            sole = len(result.uses) == 1 and result not in escaped
            self.findings.uses[result.name].add(result.uses[0] if sole else None)
        self.results.clear()
        self.live.clear()
        self.findings.batches += 1
