"""A user's batches: how they are run, run again, and added up across ranks."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, distributed, nn

from dtype_bridge._compat.torch import tree_map_only
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layer_kinds import is_stock, kind_of
from dtype_bridge.models.runtime.experts import product, run_experts
from dtype_bridge.models.subclasses import original_class

Run = Callable[[Any, Any], Any]


def call(model: nn.Module, batch: Any) -> Any:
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
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _copied(batch: Any) -> Any:
    batch = dict(batch) if isinstance(batch, Mapping) and hasattr(batch, "data") else batch
    return tree_map_only(Tensor, lambda x: x.detach().clone(), batch)


class Batches:
    """It can be iterated many times. A generator's batches are copied, as it may reuse a buffer."""

    def __init__(self, model: nn.Module, given: Any, run: Run, across_ranks: bool) -> None:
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
        self._given, self.run = given, run
        self.is_shared = (
            across_ranks and distributed.is_available() and distributed.is_initialized()
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._given)

    def steps(self, passes: int) -> int | None:
        with contextlib.suppress(TypeError):  # A DataLoader of a stream has no length after all.
            return passes * len(self._given) if isinstance(self._given, Sized) else None
        return None

    def gathered(self, mine: Any) -> list[Any]:
        """What each rank found."""
        everyone = [mine] * (distributed.get_world_size() if self.is_shared else 1)
        if self.is_shared:
            distributed.all_gather_object(everyone, mine)
        return everyone

    def require_some(self, count: int) -> None:
        if not sum(self.gathered(count)):
            raise ArgumentError("Calibration needs at least one batch.")


def _real_tokens(batch: Any) -> Tensor | None:
    """Where the batch's attention_mask, if it has one, does not mark padding."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return mask != 0 if isinstance(mask, Tensor) and mask.numel() else None


def real_rows(x: Tensor, batch: Any) -> Tensor:
    """`x` as [rows, features], without padding. Some models have flattened its tokens already."""
    if x.is_nested:
        return torch.cat([part.flatten(0, -2) for part in x.unbind()])
    rows, real = x.reshape(-1, x.shape[-1] if x.dim() else 1), _real_tokens(batch)
    if real is not None and x.shape[:-1] in (real.shape, (real.numel(),)):
        return rows[real.flatten().to(x.device)]
    return rows


def _routed_rows(experts: int, real: Tensor, x: Tensor) -> Tensor:
    """An argument of the experts without padding. Llama 4 repeats the tokens for each expert."""
    if x.dim() != 2 or len(x) not in (real.numel(), experts * real.numel()):
        return x
    return x[real.flatten().repeat(len(x) // real.numel()).to(x.device)]


def inputs_of(
    layer: Any, args: Any, kwargs: Any, batch: Any = None
) -> dict[str, tuple[Tensor, Tensor | None]]:
    """What each weight of a layer is multiplied with in this call, and for experts the offsets."""
    kind, found = kind_of(layer), {}
    assert kind is not None
    if not kind.batch_dims:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        is_data = first is not None and first.is_floating_point() and kind.weights == ("weight",)
        return {"weight": (first, None)} if first is not None and is_data else {}

    def multiply(name: str, x: Tensor, offsets: Tensor) -> Tensor:
        found[name] = x, offsets
        w = getattr(layer, name).detach()
        return product(layer, name, kind.in_axis, x.to(w.dtype), w, offsets)

    if is_stock(original_class(layer)):
        if (real := _real_tokens(batch)) is not None:
            unpadded = functools.partial(_routed_rows, layer.num_experts, real)
            args, kwargs = tree_map_only(Tensor, unpadded, (args, kwargs))
        run_experts(layer, multiply, *args, **kwargs)
    return found  # type: ignore[return-value]
