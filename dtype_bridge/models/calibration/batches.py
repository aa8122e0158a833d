"""A user's batches: how they are run, run again, and added up across ranks."""

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn

from dtype_bridge._compat.torch import tree_map_only
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layer_kinds import is_stock, kind_of
from dtype_bridge.models.runtime.experts import Experts, product, run_experts
from dtype_bridge.models.subclasses import original_class

Run = Callable[[Any, Any], Any]  # From the model and a batch to the output.
_Value = TypeVar("_Value")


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


def _copied(batch: object) -> object:
    if isinstance(batch, Mapping) and hasattr(batch, "data"):  # Such as a tokenizer's output.
        batch = dict(batch)
    return tree_map_only(Tensor, lambda x: x.detach().clone(), batch)


class Batches:
    """The user's batches, in a form that can be iterated many times.

    A generator's batches are copied, as it may reuse a buffer.
    """

    def __init__(
        self, model: nn.Module, given: Iterable[Any], run: Run, across_ranks: bool
    ) -> None:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ArgumentError(
                "Calibration needs real weights, and the model is on the meta device."
            )
        if isinstance(given, Tensor | Mapping):
            given = [given]
        elif isinstance(given, str) or not (
            isinstance(given, Iterable) or hasattr(given, "__getitem__")
        ):
            raise ArgumentError(f"batches must be an iterable of inputs, not {given!r:.80}.")
        elif isinstance(given, Iterator):
            given = [_copied(batch) for batch in given]
        self._given = given
        self.run = run
        self.is_shared = (
            across_ranks and distributed.is_available() and distributed.is_initialized()
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._given)

    def steps(self, passes: int) -> int | None:
        """Returns how many runs this many passes take, or None if that is unknown."""
        with contextlib.suppress(TypeError):  # A DataLoader of a stream has no length after all.
            return passes * len(self._given) if isinstance(self._given, Sized) else None
        return None

    def gathered(self, own: _Value) -> list[_Value]:
        """Returns the value of every rank, given this rank's."""
        if not self.is_shared:
            return [own]
        by_rank = [own] * distributed.get_world_size()
        distributed.all_gather_object(by_rank, own)
        return by_rank

    def require_some(self, count: int) -> None:
        if not sum(self.gathered(count)):
            raise ArgumentError("Calibration needs at least one batch.")


def _real_tokens(batch: object) -> Tensor | None:
    """Returns a mask of the tokens that are not padding, if the batch has an attention_mask."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return mask != 0 if isinstance(mask, Tensor) and mask.numel() else None


def real_rows(x: Tensor, batch: object) -> Tensor:
    """Returns `x` as [rows, features], without padding. Its tokens may be flattened already."""
    if x.is_nested:
        return torch.cat([part.flatten(0, -2) for part in x.unbind()])
    features = x.shape[-1] if x.dim() else 1
    rows = x.reshape(-1, features)
    real = _real_tokens(batch)
    if real is not None and x.shape[:-1] in (real.shape, (real.numel(),)):
        return rows[real.flatten().to(x.device)]
    return rows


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
