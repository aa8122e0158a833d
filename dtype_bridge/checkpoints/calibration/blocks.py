"""Runs a model with only one of its blocks in memory.

The model's own forward runs each time, so that it makes each block's masks and positions. The
blocks that are done give back what the last of them computed, and the run ends after the next.
"""

import functools
import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import buffers_of, parameters_of, tree_map_only
from dtype_bridge.checkpoints.calibration.samples import Window
from dtype_bridge.checkpoints.loading import rebuilt_buffers, source_of_each
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.readers.tensor_mapping import (
    ModelTensor,
    match_sources,
    model_tensors,
)
from dtype_bridge.layouts.stored import dequantized
from dtype_bridge.models.plans.disk_names import DiskNames
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.module_names import lineage, parent_of

REST = ""  # The name of all that is in no block, which is calibrated last.


class BlockIsRepeated(Exception):
    """The model calls a block more than once, so its blocks cannot be taken one by one."""


class _EndOfRun(Exception):
    def __init__(self, block: str, output: object = None) -> None:
        self.block, self.output = block, output


class _BlockResult(NamedTuple):
    output: Any
    shared: dict[int | str, dict[Any, Any]]  # The dicts among its arguments, which it may fill.


def _moved(tree: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device, copy=True), tree)


def _dict_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {key: value for key, value in arguments if isinstance(value, MutableMapping)}


def block_names(model: nn.Module) -> list[str]:
    """Returns the outermost modules that the model repeats in a list."""
    classes, modules = hf.block_class_names(model), dict(model.named_modules())
    blocks: dict[str, None] = {}
    for name, module in modules.items():
        is_in_list = isinstance(modules[parent_of(name)], nn.ModuleList)
        if is_in_list and type(module).__name__ in classes and not blocks.keys() & lineage(name):
            blocks[name] = None
    return list(blocks)


class BlockwiseModel:
    """Takes a model on the meta device, and fills all but its blocks from the checkpoint."""

    def __init__(
        self,
        model: nn.Module,
        blocks: list[str],
        checkpoint: Checkpoint,
        windows: list[Window],
        device: torch.device,
    ) -> None:
        self.model = model
        self.batches = list(enumerate(windows))
        self._checkpoint, self._device = checkpoint, device
        survey = Survey(model)
        targets = list(model_tensors(survey))
        with warnings.catch_warnings(action="ignore"):  # What the model leaves out is carried over.
            matched = match_sources(targets, DiskNames(model), checkpoint)
            self._sources = source_of_each(targets, matched, checkpoint)
        self._targets: dict[str, list[ModelTensor]] = {name: [] for name in (REST, *blocks)}
        for target in targets:
            owners = [name for name in lineage(target.path) if name in self._targets]
            self._targets[owners[-1]].append(target)
        for path, module in survey.modules.items():
            for name, buffer in rebuilt_buffers(survey, path).items():
                buffers_of(module)[name] = buffer.to(device)
        for name in blocks:
            vars(survey.modules[name])["forward"] = functools.partial(self._call_block, name)

        self._done: list[str] = []
        self._current: str | None = None
        self._last_done: dict[str, str] = {}  # In each list of blocks.
        self._results: dict[str, dict[int, _BlockResult]] = {}  # Of those, and of the current one.
        self._window = 0
        self._called: set[str] = set()  # In this run.
        self._placeholders: dict[str, Any] = {}
        self._load(REST)

    @staticmethod
    def _put(target: ModelTensor, tensor: Any) -> None:
        is_parameter = target.attribute in parameters_of(target.module)
        table = parameters_of(target.module) if is_parameter else buffers_of(target.module)
        table[target.attribute] = tensor

    def _load(self, block: str) -> None:
        loaded: dict[int, Tensor] = {}  # Tied tensors are read once.
        for target in self._targets[block]:
            key, dtype = target.identity, target.dtype
            if key not in loaded:
                stored = self._sources[target.name].assemble(self._checkpoint.__getitem__)
                values = dequantized(stored, dtype).to(self._device, dtype).contiguous()
                is_parameter = isinstance(target.current, nn.Parameter)
                loaded[key] = nn.Parameter(values, requires_grad=False) if is_parameter else values
            self._put(target, loaded[key])

    def _replayed(self, block: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Only the last block that is done has its own output. Those before it need its shape."""
        last = self._last_done[parent_of(block)]
        result = self._results[last][self._window]
        if block != last:
            if last not in self._placeholders:
                self._placeholders[last] = _moved(result.output, self._device)
            return self._placeholders[last]
        for key, argument in _dict_arguments(args, kwargs).items():
            argument.update(_moved(result.shared[key], self._device))
        return _moved(result.output, self._device)

    def _call_block(self, block: str, /, *args: Any, **kwargs: Any) -> Any:
        if block in self._called:
            raise BlockIsRepeated
        self._called.add(block)
        if block in self._done:
            return self._replayed(block, args, kwargs)
        if block != self._current:
            raise _EndOfRun(block)
        module = self.model.get_submodule(block)
        output = type(module).forward(module, *args, **kwargs)
        shared = {key: dict(value) for key, value in _dict_arguments(args, kwargs).items()}
        self._results[block][self._window] = _moved(_BlockResult(output, shared), "cpu")
        raise _EndOfRun(block, output)

    def _run(self, batch: tuple[int, Window]) -> _EndOfRun:
        self._window, window = batch
        self._called, self._placeholders = set(), {}
        try:
            return _EndOfRun(REST, self.model(**_moved(window, self._device), use_cache=False))
        except _EndOfRun as end:
            return end.with_traceback(None)

    def run(self, unused_model: object, batch: tuple[int, Window]) -> object:
        """Runs one of `batches` to the end of the current block, and returns that one's output."""
        return self._run(batch).output

    def each_block(self) -> Iterator[str]:
        """Yields the blocks that the batches reach, each while it is in memory, and then REST."""
        while (block := self._run(self.batches[0]).block) != REST:
            self._current, self._results[block] = block, {}
            self._load(block)
            yield block
            for batch in self.batches:
                if batch[0] not in self._results[block]:
                    self._run(batch)
            for target in self._targets[block]:
                self._put(target, target.current)
            self._results.pop(self._last_done.get(parent_of(block), REST), None)
            self._last_done[parent_of(block)] = block
            self._done.append(block)
            self._current = None
        yield REST
