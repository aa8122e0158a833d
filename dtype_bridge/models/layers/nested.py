"""Runs a layer that takes only dense tensors on a nested one."""

from collections.abc import Callable

import torch
from torch import Tensor


def over_nested(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Returns a tensor that is nested as `x` is. `forward` has to keep its input's leading axes."""
    if x.layout != torch.jagged:  # nn.TransformerEncoder makes these from padded batches.
        return torch.nested.as_nested_tensor([forward(sequence) for sequence in x.unbind()])
    # The ragged axis is the one whose size is symbolic.
    ragged_axis = next(axis for axis in range(1, x.dim()) if not isinstance(x.size(axis), int))
    return torch.nested.nested_tensor_from_jagged(
        forward(x.values()),
        x.offsets(),  # type: ignore[attr-defined]
        x.lengths(),  # type: ignore[attr-defined]
        jagged_dim=ragged_axis,
    )
