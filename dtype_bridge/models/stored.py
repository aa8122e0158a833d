"""The modules that hold a converted layer's codes and scales."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from dtype_bridge.tensors.quantized import TENSORS, QuantizedTensor, assembled, tensors_of
from dtype_bridge.tensors.storage import as_bytes, format_of, holder


class Stored(nn.Module):
    """Buffers whose bits `.half()` and its kin leave alone. Those change `dtype` instead."""

    _version = 1

    def __init__(self, dtype: torch.dtype, **buffers: Tensor) -> None:
        super().__init__()
        self.dtype = dtype
        self.trainable = True  # Whether the weight that `restore` makes requires a gradient.
        for name, tensor in buffers.items():
            self.register_buffer(name, as_bytes(tensor))

    def tensors(self) -> dict[str, Any]:
        return dict(self._buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = next((t.device for t in self.buffers()), "cpu")
        probe = fn(torch.empty(0, dtype=self.dtype, device=device))
        self.dtype = probe.dtype

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(probe.device)

        super()._apply(moved)
        return self

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Half of another scheme's tensors would fit, so it is all of them or none."""
        given = {key[len(prefix) :]: t for key, t in state.items() if key.startswith(prefix)}
        found, wanted = _summary(given), _summary(self.tensors())
        if metadata.get("version", 1) > self._version:
            rest[-1].append(f"{prefix[:-1]} was stored by a later dtype_bridge. Upgrade it.")
        elif given and found != wanted:
            rest[-1].append(
                f"{prefix[:-1]} holds {wanted}, but the state dict has {found}. "
                "Convert the model with the plan that the state dict was made with."
            )
        else:
            super()._load_from_state_dict(state, prefix, metadata, *rest)


def _summary(tensors: dict[str, Tensor]) -> str:
    return ", ".join(f"{name} ({t.dtype}, {list(t.shape)})" for name, t in sorted(tensors.items()))


class StoredWeight(Stored):
    """One quantized weight. Tied layers share this module, so that moving them keeps the tie."""

    def __init__(self, q: QuantizedTensor) -> None:
        # Narrow tensors are kept as bytes, so their names say what they hold.
        element, scale = format_of(q.scheme.element), format_of(q.scheme.scale)
        names = f"data_{element.name}", f"scale_{scale.name}", *TENSORS[2:]
        pairs = zip(names, tensors_of(q), strict=True)
        super().__init__(q.dtype, **{name: t for name, t in pairs if t is not None})
        self.names = names
        self.scheme, self.shape, self.axis = q.scheme, tuple(q.shape), q.axis

    def quantized(self, dtype: torch.dtype | None = None) -> QuantizedTensor:
        held: Any = self._buffers
        data, scale, global_scale, zero_point = [held.get(name) for name in self.names]
        element = holder(format_of(self.scheme.element))
        return assembled(
            data.view(element),
            scale.view(holder(format_of(self.scheme.scale))),
            global_scale,
            None if zero_point is None else zero_point.view(element),
            *(self.scheme, torch.Size(self.shape), self.axis, dtype or self.dtype, False),
        )

    def extra_repr(self) -> str:
        return f"{self.scheme}, shape={self.shape}"
