"""Runs a model with only one of its blocks in memory.

The model's own forward runs each time, so that it makes each block's masks and positions. The
blocks that are done give back what they computed, and the run ends after the current one.

A part of the model is one block, or REST: all that is in no block, such as the embedding and the
lm_head. A stage is the calibration of one part. The source reads the weights from the checkpoint.
The survey lists the model's modules and tensors, and a path is a module's dotted name. The probe is
a first run, which finds the order of the blocks.
"""

import contextlib
import functools
import math
import typing
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import buffers_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.layouts.stored import dequantized
from dtype_bridge.models.buffers import rebuilt_buffers
from dtype_bridge.models.calibration.batches import Batches, evaluating
from dtype_bridge.models.calibration.block_order import REST, BlockOrder, block_names
from dtype_bridge.models.calibration.block_outputs import (
    BlockOutputs,
    BlockResult,
    LeafKey,
    replay_result,
    result_of,
)
from dtype_bridge.models.calibration.data.samples import Sample, for_model
from dtype_bridge.models.calibration.runner import MIN_SPARE_BYTES, Runner, Stage, tensors_in
from dtype_bridge.models.plans.entries import by_module
from dtype_bridge.models.plans.inventory import ModelTensor, Survey
from dtype_bridge.models.sources import Source
from dtype_bridge.plumbing.module_names import lineage
from dtype_bridge.plumbing.progress import progress

# What a stage may hold beside its weights, for each of their bytes.
_SPARE_IN_A_BLOCK = 4  # The Hessians of a dense block in 16 bits then fit at once.
_SPARE_IN_THE_REST = 1 / 8
# This is in torch's error if a model writes to a weight that is not loaded, as RWKV does.
_WRITE_TO_A_BLANK = "refers to a single memory location"


class _EndOfRun(Exception):
    """Ends a run with the current block's result, or None if the sample skips that block."""

    def __init__(self, result: BlockResult | None) -> None:
        self.result = result


def _tied_sets(survey: Survey) -> list[list[ModelTensor]]:
    """Returns, for each tensor that belongs in a checkpoint, all the places that hold it."""
    by_identity = defaultdict(list)
    for tensor in survey.saved_tensors():
        by_identity[tensor.identity].append(tensor)
    return list(by_identity.values())


def _blank_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns one NaN or 0, expanded to the tensor's shape so that it takes no memory."""
    filler = math.nan if tensor.is_floating_point() else 0
    one_value = torch.full((), filler, dtype=tensor.dtype, device=device)
    blank = one_value.expand(tensor.shape).detach()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(blank, requires_grad=False)
    return blank


class BlockwiseModel:
    """Takes a model on the meta device, and fills each part from the source while it is needed."""

    def __init__(
        self,
        model: nn.Module,
        source: Source,
        samples: Sequence[Sample],
        device: torch.device,
        across_ranks: bool,
    ) -> None:
        """`samples` are the model's inputs, and `device` is where it runs.

        With `across_ranks` in a distributed job, the ranks that hold this model divide the samples.
        """
        self._model = model
        self._survey = Survey(model)
        self._source = source
        self._samples = samples
        self._device = device
        # A batch is the index of a sample, and each rank takes its share of them.
        all_batches = Batches(model, range(len(samples)), self._run, across_ranks)
        self._batches = all_batches.only(all_batches.share_of(list(range(len(samples)))))
        self._outputs = BlockOutputs(device)
        # For each part, which is a block or REST: its modules' paths, and the tensors to load.
        self._modules: dict[str, set[str]] = {}
        self._tensors: dict[str, list[ModelTensor]] = {}

        self._current = REST  # The block that is being calibrated.
        # The blocks' outputs that later parts read. While it is None, runs keep no results.
        self._needed: Container[LeafKey] | None = None
        self._done: set[str] = set()  # The blocks whose results are replayed.
        self._sample = 0  # The index of the sample that is running.
        self._called: set[str] = set()  # The blocks that this run has called.
        self._placeholders: dict[object, Tensor] = {}  # This run's NaNs for outputs not kept.

    def _part_of(self, path: str) -> str:
        """Returns the innermost block that is or holds this module, or else REST."""
        # The lineage of "layers.0.mlp" is "", "layers", "layers.0" and "layers.0.mlp".
        enclosing_parts = [name for name in lineage(path) if name in self._modules]
        return enclosing_parts[-1]  # REST encloses every module.

    def _assign_to_blocks(self, blocks: Collection[str]) -> None:
        """Gives each module and tensor to its block, or to REST.

        A tensor that several blocks share goes to REST.
        """
        self._modules = {name: set() for name in (REST, *blocks)}
        for path in self._survey.modules:
            self._modules[self._part_of(path)].add(path)
        self._tensors = {name: [] for name in self._modules}
        for tied in _tied_sets(self._survey):
            owners = {self._part_of(tensor.path) for tensor in tied}
            owner = owners.pop() if len(owners) == 1 else REST
            self._tensors[owner].append(tied[0])  # Loading it in one place fills the others too.

    def _leave_meta_device(self) -> None:
        """Replaces each meta tensor with a blank: a NaN or 0 on the device, expanded to its shape.

        A blank takes no memory. The buffers that no checkpoint holds get their real values instead.
        The blanks are swapped into the existing tensor objects, so that tied weights stay tied and
        the survey stays valid.
        """
        for name, buffer in rebuilt_buffers(self._survey).items():
            path, _, attribute = name.rpartition(".")
            buffers_of(self._survey.modules[path])[attribute] = buffer.to(self._device)
        for tensor in *self._model.parameters(), *self._model.buffers():
            if tensor.is_meta:
                torch.utils.swap_tensors(tensor, _blank_like(tensor, self._device))

    @contextlib.contextmanager
    def _loaded(self, part: str) -> Iterator[None]:
        """Fills the tensors of a block, or of REST, from the source until the context ends."""
        with contextlib.ExitStack() as unloading:
            for tensor in self._tensors[part]:
                in_model = typing.cast(Tensor, tensor.current)
                values = dequantized(self._source.read(tensor.name), in_model.dtype)
                unloading.callback(setattr, in_model, "data", in_model.data)  # Puts the blank back.
                in_model.data = values.to(self._device, in_model.dtype).contiguous()
            yield

    @contextlib.contextmanager
    def _block_forwards_replaced(self, function: Callable[..., Any]) -> Iterator[None]:
        """Replaces each block's forward with `function(name, *args, **kwargs)`."""
        with contextlib.ExitStack() as restoring:
            for name in self._modules.keys() - {REST}:
                attributes = vars(self._survey.modules[name])
                attributes["forward"] = functools.partial(function, name)
                restoring.callback(attributes.pop, "forward", None)
            yield

    def _run(self, model: nn.Module, sample: int) -> object:
        """Runs the sample of this index to the end of the current block, and returns its result.

        That is None if the sample never calls the block. For REST, it is the model's output.
        """
        self._sample = sample
        self._called = set()
        self._placeholders = {}
        try:
            # `for_model` copies the sample to the device, with its floats in the model's dtype.
            output = model(**for_model(self._samples[sample], model, self._device))
        except _EndOfRun as end:  # `_call_block` raises it to skip the rest of the model.
            return end.result
        return output if self._current == REST else None

    def _largest_of_each_kind(self) -> list[int]:
        """Returns the index of the largest sample with each set of keys.

        For example, that is one with only input_ids, and one with input_ids and pixel_values.
        """
        sizes = [sum(x.numel() for x in tensors_in(sample)) for sample in self._samples]
        smallest_first = sorted(range(len(sizes)), key=sizes.__getitem__)
        # A larger sample overwrites a smaller one that has the same keys.
        largest_by_keys = {frozenset(self._samples[index]): index for index in smallest_first}
        return list(largest_by_keys.values())

    def _probe(self) -> BlockOrder:
        """Runs the largest sample of each kind through the whole model, a block at a time.

        Returns the observer, which has then seen the order of the blocks, and which outputs of
        earlier blocks each one reads.
        """
        # The modules in no block whose weights can be converted, such as the lm_head.
        outside_blocks = [
            name for name in by_module(self._survey.layers) if name in self._modules[REST]
        ]
        order = BlockOrder(outside_blocks)

        def run_block(block: str, /, *args: Any, **kwargs: Any) -> Any:
            # Only this block is loaded, and `order` does not follow the functions inside it.
            with order.inside_a_block(), self._loaded(block):
                return order.run_block(block, self._survey.modules[block], args, kwargs)

        probed_batches = self._batches.only(self._largest_of_each_kind())
        with self._loaded(REST), self._block_forwards_replaced(run_block):
            Runner(self._survey, probed_batches).run([order])
        return order

    def _block_order(self) -> dict[str, set[LeafKey]]:
        """Returns the blocks in order, each with the outputs that are still needed after it.

        A block that is called more than once, as ALBERT's is, stays in memory throughout. If the
        model writes to the weights of its blocks, this warns and returns no blocks. It also divides
        the modules and tensors among the blocks that it returns.
        """
        blocks = block_names(self._model)
        # The probe is repeated, with the repeated blocks moved to REST, until it finds none.
        while blocks:
            self._assign_to_blocks(blocks)
            try:
                order = self._probe()
            except RuntimeError as error:
                if _WRITE_TO_A_BLANK not in str(error):
                    raise
                message = "The model changes its blocks' weights as it runs, so it is loaded whole."
                warnings.warn(message, stacklevel=2)
                break
            if not order.repeated:
                return order.needed_after_each()
            blocks = [name for name in blocks if name not in order.repeated]
        self._assign_to_blocks([])  # The whole model is REST.
        return {}

    def _call_block(self, block: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the forward of every block.

        A block that is done returns its stored result. The current block runs, and the run ends.
        Raises ArgumentError if the sample calls a block in a way that the probe did not see.
        """
        is_second_call = block in self._called
        self._called.add(block)
        if block in self._done and self._outputs.has(block, self._sample) and not is_second_call:
            result = self._outputs.replayed(block, self._sample, self._placeholders)
            return replay_result(result, args, kwargs)
        # Either a finished block has no result for this call, or the probe never saw the block.
        if block in self._done or self._current == REST:
            raise ArgumentError(
                f"The samples take different ways to {block}, so the blocks cannot be calibrated "
                "one by one. Load the model, and call models.convert."
            )
        if block != self._current:  # A later block, so this sample skips the current one.
            raise _EndOfRun(None)
        result = result_of(self._survey.modules[block], args, kwargs)
        if self._needed is not None:  # The stage's last pass, whose results later stages replay.
            self._outputs.keep(block, self._sample, result, self._needed)
        raise _EndOfRun(result)

    def _stage(self, part: str, before_last_pass: Callable[[], None]) -> Stage:
        """Returns the Stage of a block or of REST, with spare bytes in proportion to its size."""
        nbytes = sum(typing.cast(Tensor, each.current).nbytes for each in self._tensors[part])
        spare_per_byte = _SPARE_IN_THE_REST if part == REST else _SPARE_IN_A_BLOCK
        spare_bytes = max(MIN_SPARE_BYTES, spare_per_byte * nbytes)
        runner = Runner(self._survey, self._batches)
        return Stage(part, runner, self._modules[part], spare_bytes, before_last_pass)

    def _keep_outputs(self, needed: Container[LeafKey]) -> None:
        """Makes the runs from now on store the current block's result, for later stages to replay.

        Only the outputs in `needed`, which later parts of the model read, keep their values.
        """
        self._needed = needed

    def _run_samples_without_result(self, block: str) -> None:
        """Runs each sample that has no stored result for the current block, so that it gets one."""
        with evaluating(self._model):
            for sample in self._batches:
                if not self._outputs.has(block, sample):
                    self._run(self._model, sample)

    def stages(self) -> Generator[Stage, None, None]:
        """Yields each block that the samples reach while it is in memory, and then the rest.

        The caller calibrates each stage before it asks for the next. A block's results are then
        kept for every sample, so that later stages replay them and need not load that block.
        """
        self._leave_meta_device()  # Each weight becomes a blank that takes no memory.
        needed_after = self._block_order()  # For each block, the outputs that later parts read.
        with (
            self._loaded(REST),
            self._block_forwards_replaced(self._call_block),
            progress("Calibrating blocks", len(needed_after) + 1) as advance,
        ):
            for block, needed in needed_after.items():
                self._current = block
                with self._loaded(block):
                    start_keeping_outputs = functools.partial(self._keep_outputs, needed)
                    yield self._stage(block, before_last_pass=start_keeping_outputs)
                    start_keeping_outputs()  # In case the caller ran no pass.
                    self._run_samples_without_result(block)
                self._needed = None
                self._done.add(block)
                advance()
            self._current = REST
            yield self._stage(REST, before_last_pass=lambda: None)
