"""The classes of converted layers."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.derived import Derived
from dtype_bridge.models.kinds import EMBEDDING, Kind, is_stock, kind_of
from dtype_bridge.models.plans.entries import LayerPlan, shown, target_name
from dtype_bridge.models.runtime.activations import autocast_dtype, decoded, input_axis, narrowed
from dtype_bridge.models.runtime.replay import PathError, is_fused_now
from dtype_bridge.tensors.layout import axes_of, block_extents
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes


def slot(name: str) -> str:
    """The child that holds what is stored for a weight, for the "input" or for the "norm"."""
    return f"stored_{name}"


def _read(name: str, layer: Any) -> Tensor:
    return decoded(layer._modules[slot(name)].quantized())


class Converted(Derived):
    """A layer whose weights are stored narrow. Reading a quantized one decodes it."""

    prefix = "Converted"
    kind: ClassVar[Kind | None]
    stock: ClassVar[bool]
    quantized_weights: ClassVar[tuple[str, ...]]
    planned: LayerPlan

    @classmethod
    def members(cls, base: type[nn.Module], *details: Any) -> dict[str, Any]:
        def reader(name: str) -> property:
            return property(lambda layer: _read(name, layer))

        facts = {"kind": kind_of(base), "stock": is_stock(base), "quantized_weights": details}
        return facts | {name: reader(name) for name in details}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.quantized_weights:
            raise ArgumentError(
                f"{name} is quantized and cannot be set. Call models.restore first."
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        entry = self.planned
        parts = [super().extra_repr(), f"scheme={entry.scheme and target_name(entry.scheme)}"]
        return ", ".join(
            filter(None, parts + [f"activations={entry.activations}"] * bool(entry.activations))
        )

    def _part(self, name: str) -> Any:
        return self._modules.get(slot(name))

    def _input(self, x: Tensor) -> Any:
        entry = self.planned
        if entry.activations is None:
            return x
        fixed = self._part("input")
        if fixed is None and entry.is_static:
            raise PathError(
                f"{shown(entry.module)} was called, but calibration never reached it, so its input "
                "has no scale. Calibrate on batches that take this path, or skip the layer."
            )
        axis = input_axis(entry.activations, len(entry.shape) - 2)
        return narrowed(x, entry.activations, axis, {} if fixed is None else fixed.tensors())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not args and (key := "input" if "input" in kwargs else "x") in kwargs and self.stock:
            args = (kwargs.pop(key),)
        if not (self.stock and args and isinstance(args[0], Tensor)):
            return self._own_forward(*args, **kwargs)
        if args[0].is_nested:  # nn.TransformerEncoder makes these from padded batches.
            return torch.nested.as_nested_tensor([self.forward(x) for x in args[0].unbind()])
        return self._look_up(*args) if self.kind is EMBEDDING else self._product(*args, **kwargs)

    def _product(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        entry = self.planned
        if not x.is_floating_point():
            raise ArgumentError(f"{shown(entry.module)} takes floating inputs, not {x.dtype}.")
        automatic = autocast_dtype(x)
        dtype, out_dtype = automatic or entry.compute or x.dtype, automatic or x.dtype
        x, operator = self.kind.bind(self, x.to(dtype), *args, **kwargs)
        w = self._part("weight").quantized(dtype) if entry.is_quantized else self.weight.to(dtype)
        norm, fused = self._part("norm"), entry.is_fused and is_fused_now(entry.module)
        bias = self.bias if norm is None else norm.bias if fused else None
        relu = "relu" if fused and entry.relu else None
        y: Tensor = operator(self._input(x), w, bias, activation=relu, out_dtype=dtype)
        if norm is not None and not fused:  # The norm will run itself, so its gain is taken out.
            channels = (..., *[None] * (len(entry.shape) - 2))
            y = y / norm.gain.masked_fill(norm.gain == 0, 1)[channels]
            y = y if self.bias is None else y + self.bias[channels]
        return y.to(out_dtype)

    def _look_up(self: Any, indices: Tensor) -> Tensor:
        stored = self._part("weight")
        if not self.planned.is_quantized:
            rows: Tensor = super().forward(indices)
            return rows.to(stored.dtype)
        q = stored.quantized()
        if axes_of(q.axis)[-1] != 1:
            return functional.embedding(indices, q.dequantize())
        return _rows(q, indices.reshape(-1)).dequantize().view(*indices.shape, q.shape[1])

    def _own_forward(self, *args: Any, **kwargs: Any) -> Any:
        entry = self.planned
        if args and isinstance(args[0], Tensor):
            args = (decoded(self._input(args[0])), *args[1:])
        if entry.is_quantized:
            return super().forward(*args, **kwargs)
        # The class reads its parameters as they are, so the inputs have to match them.
        floats = [x for x in _pytree.tree_leaves((args, kwargs)) if _is_float(x)]
        dtype = (autocast_dtype(floats[0]) or floats[0].dtype) if floats else None
        args, kwargs = _cast_all((args, kwargs), getattr(self, entry.weight).dtype)
        return _cast_all(super().forward(*args, **kwargs), dtype or self._part(entry.weight).dtype)


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _cast_all(tree: Any, dtype: torch.dtype) -> Any:
    return _pytree.tree_map(lambda x: x.to(dtype) if _is_float(x) else x, tree)


def _rows(q: QuantizedTensor, indices: Tensor) -> QuantizedTensor:
    """Some rows of a table, still quantized."""

    def picked(tensor: Any, rows: Tensor) -> Any:
        if tensor is None or tensor.dim() == 0:
            return tensor
        return as_bytes(tensor).index_select(0, rows).view(tensor.dtype)

    old, height = q.scheme, block_extents(q.shape, q.scheme, q.axis)[0]
    of_grid = indices // (q.shape[0] if height == -1 else height)
    scheme = Scheme(old.element, old.block[-1:], old.scale, old.global_scale, old.zero_point)
    return q._with(
        data=picked(q.data, indices), scale=picked(q.scale, of_grid), scheme=scheme, axis=1,
        zero_point=picked(q.zero_point, of_grid), shape=torch.Size([len(indices), q.shape[1]]),
    )  # fmt: skip


class Folded(Derived):
    """A batch norm whose work the convolution before it does."""

    prefix = "Folded"
    _step: str

    def forward(self, input: Tensor) -> Tensor:
        if not is_fused_now(self._step):
            return super().forward(input)
        if self.training and not torch.compiler.is_compiling():
            warnings.warn("A folded batch norm stays frozen in training mode.", stacklevel=1)
        return input
