"""A user's batches: how they are run, run again, and added up across ranks."""

import contextlib
import copy
import hashlib
import inspect
import typing
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, IterableDataset

from dtype_bridge._compat.torch import tree_map_only
from dtype_bridge.dtypes.errors import ArgumentError

Run = Callable[[Any, Any], Any]  # From the model and a batch to the output.
_Value = TypeVar("_Value")
_COMPARED_VALUES = 64  # Of each parameter, to tell whether two ranks hold the same model.


def call(model: nn.Module, batch: Any) -> Any:
    """Runs the model on a batch: a tensor, a tuple of arguments or a dict of them."""
    if isinstance(batch, Mapping):
        return model(**batch)
    if isinstance(batch, str):
        raise ArgumentError(f"A batch holds tensors. Tokenize {batch!r:.40} first, or pass run=.")
    if not isinstance(batch, tuple | list):
        return model(batch)
    try:
        inspect.signature(model.forward).bind(*batch)
    except TypeError as error:
        raise ArgumentError(
            f"A batch of {len(batch)} items does not fit the model's forward ({error}). "
            "If it holds labels, pass run=lambda model, batch: model(batch[0])."
        ) from error
    return model(*batch)


@contextlib.contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Puts the models in eval mode without gradients, and restores their modes afterwards."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _copy_of(leaf: Tensor | numpy.ndarray[Any, Any] | torch.Generator) -> object:
    if isinstance(leaf, torch.Generator):
        return leaf.clone_state()
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf.copy()


def copied(batch: Any) -> Any:
    """Returns the batch with a copy of each tensor, array and generator in it.

    The copies are made outside inference mode, so that autograd can use them.
    """
    if isinstance(batch, UserDict):  # Such as a tokenizer's output, which stays of its class.
        twin = copy.copy(batch)
        twin.data = copied(batch.data)
        return twin
    with torch.inference_mode(False):
        return tree_map_only((Tensor, numpy.ndarray, torch.Generator), _copy_of, batch)


def _can_be_read_again(given: object) -> bool:
    """Whether a second iteration gives the same batches, as that of a list or a data set does."""
    source = given.dataset if isinstance(given, DataLoader) else given
    return hasattr(source, "__getitem__") and not isinstance(source, IterableDataset | Iterator)


def _fingerprint(model: nn.Module) -> str:
    """Tells models apart by their parameters' names, shapes and first values."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        digest.update(f"{name} {tuple(parameter.shape)}".encode())
        # The values of a subclass are left out, since a DTensor's differ from rank to rank.
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            digest.update(repr(parameter.flatten()[:_COMPARED_VALUES].tolist()).encode())
    return digest.hexdigest()


def _ranks_with(model: nn.Module) -> "distributed.ProcessGroup":
    """Returns the group of the ranks that hold this same model. Pipeline stages hold others."""
    fingerprints = [""] * distributed.get_world_size()
    distributed.all_gather_object(fingerprints, _fingerprint(model))
    ranks_by_model = defaultdict(list)
    for rank, fingerprint in enumerate(fingerprints):
        ranks_by_model[fingerprint].append(rank)
    if len(ranks_by_model) == 1:
        return typing.cast("distributed.ProcessGroup", distributed.group.WORLD)
    # This makes one process group for each model, and returns the one that has this rank.
    own_group, _ = distributed.new_subgroups_by_enumeration(list(ranks_by_model.values()))
    return typing.cast("distributed.ProcessGroup", own_group)


class Batches:
    """The user's batches, in a form that can be iterated many times.

    Each pass gets copies, as a model may change its input. What can be read only once is copied
    and kept, as it may refill one buffer.
    """

    def __init__(
        self, model: nn.Module, given: Iterable[Any], run: Run, across_ranks: bool
    ) -> None:
        """`given` is an iterable of batches, or one batch that is a tensor or a dict.

        With `across_ranks` in a distributed job, this is a collective: it finds `group`, the ranks
        that hold the same model. Otherwise `group` is None.
        """
        is_iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")
        if isinstance(given, Tensor | Mapping):
            given = [given]
        elif isinstance(given, str) or not is_iterable:
            raise ArgumentError(f"batches must be an iterable of inputs, not {given!r:.80}.")
        elif not _can_be_read_again(given):
            given = [copied(batch) for batch in given]
        self._given = given
        self.run = run
        is_distributed = distributed.is_available() and distributed.is_initialized()
        self.group = _ranks_with(model) if across_ranks and is_distributed else None

    def __iter__(self) -> Iterator[Any]:
        return map(copied, self._given)

    def only(self, chosen: list[Any]) -> "Batches":
        """Returns Batches of just `chosen`, to be run in the same way and by the same ranks."""
        twin = copy.copy(self)
        twin._given = chosen
        return twin

    def share_of(self, items: list[_Value]) -> list[_Value]:
        """Returns this rank's share of a list that every rank has: every n-th item, for n ranks."""
        if self.group is None:
            return items
        return items[distributed.get_rank(self.group) :: distributed.get_world_size(self.group)]

    def steps(self, passes: int) -> int | None:
        """Returns `passes` times the number of batches, or None if that number is unknown."""
        with contextlib.suppress(TypeError):  # From a DataLoader whose data set has no length.
            return passes * len(self._given) if isinstance(self._given, Sized) else None
        return None

    def gathered(self, own: _Value) -> list[_Value]:
        """Returns the value of every rank that holds this model, given this rank's."""
        if self.group is None:
            return [own]
        by_rank = [own] * distributed.get_world_size(self.group)
        distributed.all_gather_object(by_rank, own, self.group)
        return by_rank

    def require_some(self, count: int) -> None:
        """Raises if no rank had any data. `count` is this rank's number of batches or tokens."""
        if not sum(self.gathered(count)):
            raise ArgumentError("Calibration needs at least one batch.")
