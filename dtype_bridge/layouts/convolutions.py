"""Our own layout for convolutions, which compressed-tensors cannot hold.

A weight's codes and scales are stored as they are held, and `dtype_bridge.json` describes them.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.config import LayerConfig
from dtype_bridge.layouts.stored import RawTensors
from dtype_bridge.layouts.weight_layout import Weight
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme, to_fields
from dtype_bridge.tensors.storage import as_bytes

SECTION = "convolutions"  # Its key in the notes, which are the content of `dtype_bridge.json`.
_SUFFIXES = "_codes", "_codes_scale", "_codes_global_scale", "_codes_zero_point"


def description(q: QuantizedTensor, activations: Scheme | None, static: bool) -> dict[str, Any]:
    """Returns a convolution's entry in `dtype_bridge.json`, given its weight and input scheme."""
    return {
        "scheme": to_fields(q.scheme),
        "shape": list(q.shape),
        "axis": list(axes_of(q.axis)),
        "activations": None if activations is None else to_fields(activations),
        "static": static,
    }


def tensors(name: str, q: QuantizedTensor) -> dict[str, Tensor]:
    """Returns what is stored for a weight. The codes have their packed axis last."""
    # The rest are the scale, the global scale and the zero point, in the order of `_SUFFIXES`.
    codes, *rest = [None if part is None else as_bytes(part) for part in tensors_of(q)]
    assert codes is not None
    packed_axis = axes_of(q.axis)[-1]
    parts = zip(_SUFFIXES, [codes.movedim(packed_axis, -1), *rest], strict=True)
    return {name + suffix: part for suffix, part in parts if part is not None}


def choice_of(described: Any) -> LayerConfig:
    """Returns a convolution's schemes from its entry in `dtype_bridge.json`. Raises if damaged."""
    try:
        inputs = described["activations"]
        return LayerConfig(
            scheme=Scheme(**described["scheme"]),
            activations=None if inputs is None else Scheme(**inputs),
            static=bool(described["static"]),
        )
    except (TypeError, KeyError) as error:
        raise CheckpointError(f"A convolution's description is damaged: {error!r}.") from error


def _read(
    described: Mapping[str, Any],
    scheme: Scheme,
    codes: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    zero_point: Tensor | None,
) -> QuantizedTensor:
    """Returns a convolution's weight from its stored tensors and its entry in `dtype_bridge.json`.

    The codes were stored with their packed axis last. It goes back to the last of the entry's axes.
    """
    try:
        axis = described["axis"]
        shape = described["shape"]
        data = codes.movedim(-1, axis[-1])
        return QuantizedTensor(
            data,
            scale,
            scheme,
            global_scale=global_scale,
            zero_point=zero_point,
            shape=shape,
            axis=axis,
        )
    except (TypeError, LookupError) as error:
        raise CheckpointError(f"Its description is damaged: {error!r}.") from error


def weights(shards: RawTensors, notes: Mapping[str, Any]) -> Iterator[Weight]:
    """Yields each convolution that the notes describe, if its codes and scales are there.

    The notes are the content of `dtype_bridge.json`. A `Weight` has the names of its stored
    tensors, with None for an absent one, and the function that reads it from them.
    """
    section = notes.get(SECTION)
    if not isinstance(section, dict):
        return
    for name, described in section.items():
        stored_names = [
            name + suffix if name + suffix in shards.headers else None for suffix in _SUFFIXES
        ]
        codes_name, scale_name, _global_scale_name, _zero_point_name = stored_names
        if codes_name is not None and scale_name is not None:
            yield Weight(name, stored_names, functools.partial(_read, described))
