"""Reads a module's tensors whole and with their values, wherever they are offloaded or sharded."""

import copy
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn

from dtype_bridge._compat.distributed import gathered, is_dtensor
from dtype_bridge._compat.offloading.places import Place
from dtype_bridge._compat.torch import own_tensors
from dtype_bridge.models.layers.storage import StoredWeight, held, ordinary_dtype


class WholeTensors(Mapping[str, Tensor]):
    """A module's own tensors. Looking one up reads it from disk, or gathers it from every rank."""

    def __init__(self, module: nn.Module, place: Place | None = None) -> None:
        self._module = module
        self._place = place  # Where its tensors are offloaded, or None if they are not.
        self._tensors = own_tensors(module)
        self._given: Collection[str] = ()  # The names that `with_values` has replaced.

    def __getitem__(self, name: str) -> Tensor:
        if self._place is None or name in self._given:
            return gathered(self._tensors[name].detach())
        return gathered(self._place.read(name).detach())

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def is_sharded(self) -> bool:
        return any(map(is_dtensor, self._tensors.values()))

    def with_shards_gathered(self) -> "WholeTensors":
        """Returns a copy whose DTensors are gathered onto the CPU now. Every rank has to call it.

        One rank can then read the copy alone.
        """
        twin = copy.copy(self)
        twin._tensors = {
            name: gathered(tensor.detach()).cpu() if is_dtensor(tensor) else tensor
            for name, tensor in self._tensors.items()
        }
        return twin

    def with_values(self, given: Mapping[str, Tensor]) -> "WholeTensors":
        """Returns a copy that gives these tensors, by name, in place of the module's own."""
        twin = copy.copy(self)
        twin._tensors = {**self._tensors, **given}
        twin._given = given.keys()
        return twin

    def ordinary(self, name: str) -> Tensor:
        """Returns what the module would hold under this name, were it not converted."""
        weight = held(self._module, name)
        if isinstance(weight, StoredWeight):  # It is quantized, so its codes are dequantized.
            return weight.decoded(weight.quantized(self))
        return self[name].to(ordinary_dtype(self._module, name))
