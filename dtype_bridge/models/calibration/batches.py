"""A user's batches: how they are run, run again, and added up across ranks."""

import contextlib
import copy
import functools
import hashlib
import inspect
import typing
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, IterableDataset

from dtype_bridge._compat.distributed import is_dtensor, is_managed_by_fsdp
from dtype_bridge._compat.torch import tree_map_only
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.experts import Experts, product, run_experts
from dtype_bridge.models.layers.kinds import is_stock, kind_of
from dtype_bridge.models.subclasses import original_class

Run = Callable[[Any, Any], Any]  # From the model and a batch to the output.
_Value = TypeVar("_Value")
_COMPARED_VALUES = 64  # Of each parameter, to tell whether two ranks hold the same model.


class WeightInput(NamedTuple):
    """What a weight is multiplied with."""

    x: Tensor
    offsets: Tensor | None = None  # For a stack of experts, where each expert's rows end.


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


def require_weights(model: nn.Module) -> None:
    is_cut = [
        is_dtensor(weight)
        for layer in model.modules()
        if not is_managed_by_fsdp(layer)
        for weight in layer.parameters(recurse=False)
    ]
    if any(is_cut):
        raise ArgumentError(
            "Calibration needs whole layers, and tensor parallelism has cut the model's. Calibrate "
            "before you shard it. A converted model can be sharded."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ArgumentError(
            "Calibration needs real weights, and the model's are on the meta device. If they are "
            "offloaded, calibrate first, or use checkpoints.convert, which reads block by block."
        )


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


def _copy_of_array(array: Tensor | numpy.ndarray[Any, Any]) -> object:
    return array.detach().clone() if isinstance(array, Tensor) else array.copy()


def copied(batch: Any) -> Any:
    """Returns a batch with its own tensors and arrays, which are no inference tensors."""
    if isinstance(batch, UserDict):  # Such as a tokenizer's output, which stays of its class.
        twin = copy.copy(batch)
        twin.data = copied(batch.data)
        return twin
    with torch.inference_mode(False):
        return tree_map_only((Tensor, numpy.ndarray), _copy_of_array, batch)


def _can_be_read_again(given: object) -> bool:
    source = given.dataset if isinstance(given, DataLoader) else given
    return hasattr(source, "__getitem__") and not isinstance(source, IterableDataset | Iterator)


def _fingerprint(model: nn.Module) -> str:
    """Tells models apart by their parameters' names, shapes and first values."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        digest.update(f"{name} {tuple(parameter.shape)}".encode())
        if type(parameter) is nn.Parameter and not parameter.is_meta:  # A DTensor is a shard.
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
        if isinstance(given, Tensor | Mapping):
            given = [given]
        elif isinstance(given, str) or not (
            isinstance(given, Iterable) or hasattr(given, "__getitem__")
        ):
            raise ArgumentError(f"batches must be an iterable of inputs, not {given!r:.80}.")
        elif not _can_be_read_again(given):
            given = [copied(batch) for batch in given]
        self._given = given
        self.run = run
        self.current: object = None  # The batch that is being run.
        is_distributed = distributed.is_available() and distributed.is_initialized()
        self.group = _ranks_with(model) if across_ranks and is_distributed else None

    def __iter__(self) -> Iterator[Any]:
        for batch in self._given:
            self.current = copied(batch)
            yield self.current

    def steps(self, passes: int) -> int | None:
        """Returns how many runs this many passes take, or None if that is unknown."""
        with contextlib.suppress(TypeError):  # A DataLoader has none if its data set has none.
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
        if not sum(self.gathered(count)):
            raise ArgumentError("Calibration needs at least one batch.")


def _real_tokens(batch: object) -> Tensor | None:
    """Returns a mask of the tokens that are not padding, if the batch has an attention_mask."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return mask != 0 if isinstance(mask, Tensor) and mask.numel() else None


def without_padding(x: Tensor, batch: object) -> Tensor:
    """Returns only the real tokens' rows, if `x` has a row for each token of a padded batch."""
    real = _real_tokens(batch)
    if x.is_nested:
        return torch.cat([part.flatten(0, -2) for part in x.unbind()])
    if real is None or x.shape[:-1] not in (real.shape, (real.numel(),)):
        return x
    return x.flatten(0, -2)[real.flatten().to(x.device)]


def real_rows(x: Tensor, batch: object) -> Tensor:
    """Returns `x` as [rows, features], without padding. Its tokens may be flattened already."""
    real = without_padding(x, batch)
    return real.reshape(-1, real.shape[-1] if real.dim() else 1)


def _routed_rows(experts: int, real: Tensor, x: Tensor) -> Tensor:
    """Drops padding from an argument of the experts. Llama 4 repeats the tokens for each one."""
    if x.dim() != 2 or len(x) not in (real.numel(), experts * real.numel()):
        return x
    repeats = len(x) // real.numel()
    return x[real.flatten().repeat(repeats).to(x.device)]


def inputs_of(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], batch: object = None
) -> dict[str, WeightInput]:
    """Returns what each weight of a layer is multiplied with in this call."""
    kind = kind_of(layer)
    assert kind is not None
    if not kind.batch_dims:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if first is None or not first.is_floating_point() or kind.weights != ("weight",):
            return {}
        return {"weight": WeightInput(first)}
    if not is_stock(original_class(layer)):
        return {}

    experts = typing.cast(Experts, layer)
    inputs = {}

    def record_and_multiply(name: str, x: Tensor, offsets: Tensor) -> Tensor:
        inputs[name] = WeightInput(x, offsets)
        w = getattr(layer, name).detach()
        return product(experts, name, kind.in_axis, x.to(w.dtype), w, offsets)

    real = _real_tokens(batch)
    if real is not None:
        drop_padding = functools.partial(_routed_rows, experts.num_experts, real)
        args, kwargs = tree_map_only(Tensor, drop_padding, (args, kwargs))
    run_experts(experts, record_and_multiply, *args, **kwargs)
    return inputs
