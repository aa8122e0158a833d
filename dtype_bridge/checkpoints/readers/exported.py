"""The records that describe a checkpoint to the rules of its readers."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.layers.kinds import CONV, CONV_TRANSPOSE, class_name, kind_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme

ONE_EXPERT = re.compile(r"(?P<stem>.*\bexperts)\.\d+\.\w+")  # The name of its Linear.
GROUPED_ROWS = "the layout has no row scales for a grouped transposed convolution"


class ExportedTensor(NamedTuple):
    """A tensor to write. If it is quantized, the layout may be unable to hold it."""

    name: str  # On disk.
    like: Value  # What `make` returns, or the same on the meta device.
    make: Callable[[], Value]
    make_unquantized: Callable[[], Tensor] | None = None  # For when it cannot stay quantized.
    memory_name: str | None = None  # Its name in the model, where that is known.
    layer: nn.Module | None = None
    activations: Scheme | None = None
    input_scale: Mapping[str, Tensor] = {}  # The arguments of `quantize` for a static input.
    rotate: int | None = None
    plan_name: str | None = None  # Of its layer, if the conversion changes it.
    obstacle: str = ""  # Why it cannot be written quantized, if the caller knows a reason.

    @property
    def group(self) -> ConfigGroup | None:
        """The tensor's schemes, as a group of the config, or None if it is not quantized."""
        if not isinstance(self.like, QuantizedTensor):
            return None
        return ConfigGroup(self.like.scheme, self.activations, bool(self.input_scale), self.rotate)

    @property
    def module_name(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_stack(self) -> bool:
        """Whether it holds a matrix for each expert."""
        kind = None if self.layer is None else kind_of(self.layer)
        return kind is not None and kind.batch_dims > 0 and self.like.ndim == 3

    @property
    def is_convolution(self) -> bool:
        return self.layer is not None and kind_of(self.layer) in (CONV, CONV_TRANSPOSE)

    @property
    def is_conv1d(self) -> bool:
        """Whether it is the [K, N] weight of GPT-2's kind of linear layer."""
        return self.layer is not None and class_name(self.layer) == "Conv1D" and self.like.ndim == 2

    def unquantized(self) -> "ExportedTensor":
        """Returns the record of the same tensor, to be written dequantized."""
        shape = tuple(self.like.shape)
        # With row scales, a grouped transposed convolution is held as [groups, inputs of a group,
        # ...]. Unquantized, those two axes are one.
        if self.obstacle == GROUPED_ROWS:
            groups, inputs, *rest = shape
            shape = (groups * inputs, *rest)
        like = torch.empty(shape, dtype=self.like.dtype, device="meta")
        make = self.make_unquantized or self.make
        return self._replace(like=like, make=make, activations=None, input_scale={}, rotate=None)


class Matrix(NamedTuple):
    """The weight of a layer on disk. Each expert's gate, up and down is one."""

    group: ConfigGroup | None  # None if it is not quantized.
    out_features: int
    in_features: int
    memory_name: str = ""  # Of its layer in the model.
    is_embedding: bool = False
