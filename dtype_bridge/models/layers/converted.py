"""The class of a converted layer, and how it takes part in what torch does to modules.

A stand-in is our replacement for the forward of a class that we know, such as nn.Linear. A layer in
a plain dtype, such as float16, is cast and not quantized. Stored tensors are those that converting
adds, such as codes and scales.
"""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.distributed import FSDP_TAKES_INTEGERS, is_called_by_fsdp, is_dtensor
from dtype_bridge._compat.torch import (
    LoadReport,
    ModuleWithStorageHooks,
    is_jit_tracing,
    is_read_by_a_forward,
    parameters_of,
)
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers import migrations, moving, sharding, state_dicts
from dtype_bridge.models.layers.direct import multiplied_directly
from dtype_bridge.models.layers.forward import StandIn, rounded_input, stand_in_for
from dtype_bridge.models.layers.frozen import freeze
from dtype_bridge.models.layers.kinds import LINEAR, TRANSPOSED_LINEAR, is_known_class, listed_kind
from dtype_bridge.models.layers.lazy_weight import lazily_cast
from dtype_bridge.models.layers.nested import over_nested
from dtype_bridge.models.layers.rereading import rereading
from dtype_bridge.models.layers.storage import WEIGHTS, StoredWeight, stored_names, stored_weights
from dtype_bridge.models.layers.weight_access import lazy_weight
from dtype_bridge.models.onnx import layers as onnx_layers
from dtype_bridge.models.onnx.exporter import is_exporting_to_onnx
from dtype_bridge.models.plans.entries import target_name
from dtype_bridge.models.subclasses import Derived


def _attribute_of_cast_layer(layer: "Converted", name: str) -> Any:
    """Returns an attribute of a layer that was cast to a plain dtype. It is the `__getattr__`.

    If a float32 layer is held in float16, a forward pass that reads `layer.weight` gets float32: a
    parent may multiply by it, or cast its activations to its dtype. Other readers, such as
    optimizers and loaders, get the float16 Parameter itself.
    """
    value = super(Converted, layer).__getattr__(name)
    is_cast = isinstance(value, nn.Parameter) and value.is_floating_point()
    if not (is_cast and is_read_by_a_forward()):
        return value
    # Any of the layer's records names an empty tensor that has the dtype from before the cast.
    stored = next(iter(layer._dtype_bridge_weights.values()))
    ordinary_dtype = super(Converted, layer).__getattr__(stored.dtype_name).dtype
    if value.dtype == ordinary_dtype:
        return value
    return lazily_cast(value, ordinary_dtype)  # type: ignore[arg-type]


def _buffers_unless_for_fsdp(layer: "Converted", recurse: bool = True) -> Iterator[Tensor]:
    """Returns the layer's buffers, or raises if the caller is FSDP.

    FSDP asks for the buffers before it changes anything, so the model is still whole at the error.
    """
    if not torch.compiler.is_compiling() and is_called_by_fsdp(frames_up=1):
        raise ArgumentError(
            f"FSDP in torch {torch.__version__} cannot shard the integer Parameters that hold a "
            "quantized weight. Use torch 2.12 or later, or DistributedDataParallel."
        )
    return super(Converted, layer).buffers(recurse)


def _weight_property(name: str) -> property:
    """Returns the property through which a quantized weight is read."""

    def read(layer: "Converted") -> Tensor:
        return lazy_weight(layer, layer._dtype_bridge_weights[name])

    return property(read)


def _freeze_stored(layer: nn.Module) -> None:
    """Freezes those of the layer's stored tensors that are Parameters."""
    for name in stored_names(layer):
        if (parameter := parameters_of(layer).get(name)) is not None:
            freeze(parameter)


def _refuse_if_quantized_weight(layer: nn.Module, name: str) -> None:
    """Raises if `name` is one of the layer's quantized weights."""
    stored = stored_weights(layer).get(name)
    if stored is not None and stored.entry.is_quantized:
        raise ArgumentError(f"{name} is quantized and cannot be set. Call models.restore first.")


class Converted(Derived, ModuleWithStorageHooks):
    """A layer with low-precision weights, which it holds as `storage.py` describes."""

    _dtype_bridge_forward: ClassVar[tuple[StandIn | None]]  # In a tuple, it is not bound.
    _dtype_bridge_is_matrix: ClassVar[bool]  # Whether it is an ordinary Linear or Conv1D.
    _dtype_bridge_weights: dict[str, StoredWeight]

    @classmethod
    def _dtype_bridge_members(cls, base: type[nn.Module], *quantized: str) -> dict[str, Any]:
        """Returns the class attributes for a converted subclass of `base`, such as nn.Linear.

        `quantized` names the weights that are held as codes. Each becomes a read-only property.
        """
        is_matrix = is_known_class(base) and listed_kind(base) in (LINEAR, TRANSPOSED_LINEAR)
        members: dict[str, Any] = {
            "__name__": f"Converted{base.__name__}",
            "_dtype_bridge_forward": (stand_in_for(base),),
            "_dtype_bridge_is_matrix": is_matrix,
        }
        if not quantized:
            # No weight is quantized, so the layer is in a plain dtype.
            members["__getattr__"] = _attribute_of_cast_layer
        elif not FSDP_TAKES_INTEGERS:
            # This torch's FSDP cannot shard the codes, so its call of `buffers` is made to raise.
            members["buffers"] = _buffers_unless_for_fsdp
        return members | {name: _weight_property(name) for name in quantized}

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute, but refuses a quantized weight, and keeps stored tensors frozen."""
        _refuse_if_quantized_weight(self, name)
        if isinstance(value, nn.Parameter) and name in parameters_of(self):
            # FSDP swaps Parameters by assignment. nn.Module would call `register_parameter`, which
            # would take FSDP's DTensors for a cut by tensor parallelism.
            parameters_of(self)[name] = value
            if name in stored_names(self):
                freeze(value)
            return
        super().__setattr__(name, value)
        if name == hf.SHARDED_FLAG:  # transformers sets it on a layer that it has sharded.
            for key, parameter in list(parameters_of(self).items()):
                if is_dtensor(parameter):
                    # It records the cut, and shards codes or scales anew if they need another.
                    sharding.follow_cut(self, key, parameter)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Registers a Parameter. A DTensor under a known name is a cut by tensor parallelism."""
        if is_dtensor(param) and name in parameters_of(self):
            # It sets the Parameter, and shards it anew if codes or scales need another axis.
            sharding.follow_cut(self, name, param)
        elif is_dtensor(param) and name in stored_weights(self):
            # RowwiseParallel cuts the weight by its name, and then replicates each Parameter.
            # A quantized weight is no Parameter, so only how it is cut is recorded.
            sharding.note_cut(self, name, param)
        else:
            _refuse_if_quantized_weight(self, name)
            super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles the layer, and freezes its codes and scales, which come as plain Parameters."""
        super().__setstate__(state)
        if WEIGHTS not in state:  # The pickle is of an earlier version.
            migrations.upgrade_layer(self)
        _freeze_stored(self)

    def _dtype_bridge_transform(self, function: moving.Transform, recurse: bool) -> None:
        """Applies `to`, `half` or their kin, which move the codes and scales but cast none."""
        super()._dtype_bridge_transform(moving.sparing_stored(self, function), recurse)
        # The codes stay contiguous under `to(memory_format=...)`, so the records note the format.
        vars(self)[WEIGHTS] = {
            name: moving.with_memory_format(stored, function)
            for name, stored in self._dtype_bridge_weights.items()
        }
        _freeze_stored(self)

    def _dtype_bridge_metadata(self) -> dict[str, Any]:
        return {state_dicts.VERSION_KEY: state_dicts.STATE_VERSION}

    def _dtype_bridge_load(self, state: dict[str, Any], prefix: str, report: LoadReport) -> None:
        """Loads the layer's part of a state dict, or reports why it does not fit.

        `prefix` starts the layer's keys, as "fc." does. `report` brings the metadata that was saved
        with the state, and collects the errors. A state of an earlier version is upgraded first.
        """
        refusal: str | None
        if report.metadata.get(state_dicts.VERSION_KEY, 0) > state_dicts.STATE_VERSION:
            refusal = f"{prefix[:-1]} was stored by a later dtype_bridge. Upgrade it."
        else:
            # Each rewrites `state` in place, and returns None if it fits.
            refusal = migrations.upgrade_state(self, state, prefix)
            refusal = refusal or state_dicts.fit_to_layer(self, state, prefix)
        if refusal is not None:
            report.errors.append(refusal)
            return
        super()._dtype_bridge_load(state, prefix, report)
        _freeze_stored(self)

    def extra_repr(self) -> str:
        """Returns the base class's description, followed by the first weight's schemes."""
        entry = next(iter(self._dtype_bridge_weights.values())).entry
        scheme_name = None if entry.scheme is None else target_name(entry.scheme)
        parts = [super().extra_repr(), f"scheme={scheme_name}"]
        if entry.activations:
            parts.append(f"activations={entry.activations}")
        return ", ".join(filter(None, parts))

    def _dtype_bridge_run(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Runs any call that the fast path does not take.

        A class that we know, such as nn.Linear, has a stand-in: our replacement for its forward.
        Any other class runs its own forward. An export to ONNX uses no stand-in. A quantized Linear
        or Conv1D has a form of its own there, and any other layer runs its class's forward.
        """
        (stand_in,) = self._dtype_bridge_forward
        weights = self._dtype_bridge_weights
        if is_exporting_to_onnx():
            stored = next(iter(weights.values()))
            has_codes = stored.names is not None
            if self._dtype_bridge_is_matrix and has_codes:
                return onnx_layers.linear(self, stored, x)
            x = onnx_layers.input_for_own_forward(self, stored, x)
            return super().forward(x, *args, **kwargs)
        if stand_in is None:  # Its own forward gets the input quantized and dequantized again.
            stored = next(iter(weights.values()))
            return super().forward(rounded_input(self, stored, x), *args, **kwargs)
        if x.is_nested:
            # `over_nested` runs the stand-in on a nested tensor's values, and nests the result.
            return over_nested(functools.partial(stand_in, self, weights), x)
        return stand_in(self, weights, x, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the layer. An eager call of a Linear or Conv1D tries the fast path first.

        A call whose first argument is no tensor goes to the base class's forward. Any other goes
        the general way. Every call runs this, so its steps are not functions of their own.
        """
        is_eager = not torch.compiler.is_compiling()
        if is_eager and self._dtype_bridge_is_matrix and len(args) == 1 and not kwargs:
            # It gives None if, say, autograd or a tracer has to see the call.
            y = multiplied_directly(self, self._dtype_bridge_weights["weight"], args[0])
            if y is not None:
                return y
        if is_eager and is_jit_tracing():
            raise ArgumentError(
                "torch.jit.trace cannot record a converted layer. Use torch.export, or for ONNX, "
                "dtype_bridge.integrations.onnx.export."
            )

        (stand_in,) = self._dtype_bridge_forward
        # A stand-in takes its input by position. torch calls it `input`, and Conv1D `x`.
        if stand_in is not None and not args:
            keyword = "input" if "input" in kwargs else "x"
            if keyword in kwargs:
                args = (kwargs.pop(keyword),)
        if not (args and isinstance(args[0], Tensor)):  # There is no input that we could quantize.
            return super().forward(*args, **kwargs)

        # Offloading hooks put their own `forward` on the instance.
        may_be_offloaded = is_eager and "forward" in vars(self)
        if may_be_offloaded and stand_in is not None and torch.is_grad_enabled():
            with rereading(self):  # Backward reloads the codes, so autograd need not keep them.
                return self._dtype_bridge_run(*args, **kwargs)
        return self._dtype_bridge_run(*args, **kwargs)
