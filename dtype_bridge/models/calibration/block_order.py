"""Finds, from a run, the order of a model's blocks and which of their outputs each one needs.

A block is a module that the model repeats in a list, such as "model.layers.3". A leaf is one item
of a block's flattened result, so ("model.layers.3", 0) names the first output of that block.
REST stands for all of the model that is in no block. A tensor's origins are the leaves from which
it was computed.
"""

import contextlib
import graphlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.torch import tree_flatten
from dtype_bridge.models.calibration.block_outputs import LeafKey, replay_result, result_of
from dtype_bridge.models.calibration.runner import (
    QUERIES,
    FunctionCall,
    ModuleCall,
    Observer,
    tensors_in,
    tensors_inside,
)
from dtype_bridge.models.static.functions import Args, Kwargs
from dtype_bridge.plumbing.module_names import lineage, parent_of

REST = ""  # The name of all that is in no block, which is calibrated last.


def block_names(model: nn.Module) -> list[str]:
    """Returns the names of the outermost modules that are of a block class and in a ModuleList."""
    block_classes = hf.block_class_names(model)  # Those in a model's `_no_split_modules`.
    modules = dict(model.named_modules())
    blocks: dict[str, None] = {}  # An ordered set.
    for name, module in modules.items():
        is_in_list = isinstance(modules[parent_of(name)], nn.ModuleList)
        if is_in_list and type(module).__name__ in block_classes:
            # The lineage of "layers.0" is "", "layers" and "layers.0".
            is_inside_a_block = bool(blocks.keys() & lineage(name))
            if not is_inside_a_block:
                blocks[name] = None
    return list(blocks)


class BlockOrder(Observer):
    """Follows each tensor that a block gives, through the code between the blocks.

    A vision tower's last block but one may feed the text model, and an encoder's last feeds every
    block of the decoder. Tensors go by their storage, so that views and writes are followed too.
    """

    watches_functions = True

    def __init__(self, layers_outside_blocks: Collection[str]) -> None:
        """`layers_outside_blocks` names the layers that are calibrated last, such as lm_head."""
        self.modules = layers_outside_blocks
        self.repeated: set[str] = set()  # The blocks that one run called more than once.
        # For each block, those that came just before it in some run.
        self._predecessors: dict[str, set[str]] = defaultdict(set)
        self._needs: dict[str, set[LeafKey]] = defaultdict(set)  # What each block, or REST, takes.
        self._called: list[str] = []  # The blocks of this run so far, in order.
        self._origins = WeakIdKeyDictionary()  # A storage -> the outputs that it was computed from.
        self._is_in_block = False

    def _origins_of(self, tree: object) -> set[LeafKey]:
        """Returns the blocks' outputs from which these tensors were computed."""
        storages = [x.untyped_storage() for x in tensors_inside(tree) if x.layout == torch.strided]
        return set().union(*[self._origins.get(storage, ()) for storage in storages])

    def before_batch(self, batch: object) -> None:
        self._called = []

    def before_module(self, call: ModuleCall) -> None:
        """Notes the blocks' outputs that feed a layer outside the blocks, such as the lm_head.

        Such layers (REST) are calibrated after all the blocks, so those outputs are kept till then.
        """
        block_outputs_read = self._origins_of((call.args, call.kwargs))
        self._needs[REST] |= block_outputs_read

    def after_function(self, call: FunctionCall, output: object) -> object:
        """Notes that a function's outputs come from the same blocks' outputs as its inputs do.

        A call inside a block is ignored, and so is one that only asks for a shape or the like.
        """
        outputs = tensors_in(output)
        reads_no_values = call.name in QUERIES and not outputs  # Such as x.size().
        if self._is_in_block or reads_no_values:
            return output
        origins = self._origins_of(call.inputs)
        if call.name == "__setitem__":  # It writes to its first argument, and returns nothing.
            outputs = call.inputs[:1]
        gives_only_float_tensors = bool(outputs) and all(x.is_floating_point() for x in outputs)
        if not gives_only_float_tensors:
            # The model may branch on an index or a Python number, so the outputs that it came from
            # are kept to the end.
            self._needs[REST] |= origins
        if origins:
            for x in outputs:
                self._origins[x.untyped_storage()] = origins
        return output

    @contextlib.contextmanager
    def inside_a_block(self) -> Iterator[None]:
        """Stops following torch functions until the context ends."""
        self._is_in_block = True
        try:
            yield
        finally:
            self._is_in_block = False

    def run_block(self, name: str, block: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Runs a block, and notes its order, the outputs that it read and those that it made.

        Returns the block's output, with a copy of each tensor.
        """
        self._needs[name] |= self._origins_of((args, kwargs))
        if name in self._called:
            self.repeated.add(name)
        self._predecessors[name].update(self._called[-1:])  # The previous block, if there is one.
        self._called.append(name)
        # The result is the block's output, and what the block put in the dicts that it was given.
        leaves, structure = tree_flatten(result_of(block, args, kwargs))
        for leaf_index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                leaves[leaf_index] = leaf.clone()  # It may be an input, or share one's storage.
                self._origins[leaves[leaf_index].untyped_storage()] = {(name, leaf_index)}
                if not leaf.is_floating_point():  # An index may decide what runs next.
                    self._needs[REST].add((name, leaf_index))
        # This puts the copies in those dicts too, and returns only the output.
        return replay_result(structure.unflatten(leaves), args, kwargs)

    def needed_after_each(self) -> dict[str, set[LeafKey]]:
        """Returns the blocks in order, each with the outputs that are still needed after it."""
        # The runs may have called different blocks. This order agrees with every one of them.
        order = list(graphlib.TopologicalSorter(self._predecessors).static_order())
        needed = set(self._needs[REST])
        needed_after = {}
        # Going backwards, `needed` is what the later blocks and REST take. Before a block, its own
        # outputs do not exist yet, and its inputs are needed.
        for block in reversed(order):
            needed_after[block] = set(needed)
            from_other_blocks = {
                (producer, index) for producer, index in needed if producer != block
            }
            needed = from_other_blocks | self._needs[block]
        return {block: needed_after[block] for block in order}
