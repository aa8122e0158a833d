"""The block Hadamard transform, which spreads an outlier over the values that share its scale."""

import torch
from torch import Tensor

from dtype_bridge._compat.torch import is_capturing
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.storage import check_tensor, high_precision_dtype, next_power_of_two

MAX_SIZE = 4096  # The transform is a product with a dense matrix of this size.
_LARGEST_CACHED_SIZE = 128


def check_size(size: object, role: str) -> int:
    """Returns a user's size of a transform, after checking it."""
    if type(size) is not int or not 2 <= size <= MAX_SIZE or size != next_power_of_two(size):
        raise ArgumentError(f"{role} is a power of two from 2 to {MAX_SIZE}, not {size!r}.")
    return size


def sylvester(size: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Returns Sylvester's Hadamard matrix [size, size], of ones and minus ones. It is symmetric.

    An entry is negative where its row and column have an odd number of set bits in common.
    """
    index = torch.arange(size, device=device)
    bits = index[:, None] & index
    for shift in 8, 4, 2, 1:  # This leaves the parity of the set bits in the lowest one.
        bits = bits ^ (bits >> shift)
    is_negative = bits & 1
    return (1 - 2 * is_negative).to(dtype)


_MATRICES: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}


def _orthonormal_hadamard(size: int, like: Tensor) -> Tensor:
    """Returns the Hadamard matrix divided by sqrt(size), in the dtype and on the device of `like`.

    Each call of a rotated layer needs it, so the small ones are cached.
    """
    key = size, like.dtype, like.device
    # A matrix made while tracing, or while a CUDA graph is captured, has no values to keep.
    can_keep = (
        size <= _LARGEST_CACHED_SIZE and is_eager(like) and not (like.is_cuda and is_capturing())
    )
    if not can_keep:
        return sylvester(size, like.dtype, like.device) * size**-0.5
    if key not in _MATRICES:
        with torch.inference_mode(False):  # A later call may record a gradient.
            on_host = sylvester(size, like.dtype, "cpu") * size**-0.5
            _MATRICES[key] = on_host.to(like.device)
    return _MATRICES[key]


def hadamard(x: Tensor, size: int, axis: int = -1, signs: Tensor | None = None) -> Tensor:
    """Multiplies each run of `size` values along `axis` by the orthonormal Hadamard matrix.

    `signs` holds `size` ones and minus ones, by which each run is multiplied first. With no signs,
    the transform is its own inverse. It is computed in float32 or wider, and has the dtype of `x`.
    """
    check_tensor(x, "x")
    high_precision_dtype(x.dtype, "x")  # It raises unless x is a float of 16 bits or more.
    check_size(size, "size")
    if type(axis) is not int or not -x.dim() <= axis < x.dim():
        raise ArgumentError(f"axis={axis!r} is no axis of a tensor of shape {tuple(x.shape)}.")
    if x.shape[axis] % size:
        raise ArgumentError(
            f"Axis {axis} has {x.shape[axis]} values, which is no multiple of {size}."
        )
    values = x.movedim(axis, -1).to(torch.promote_types(x.dtype, torch.float32))
    matrix = _orthonormal_hadamard(size, values)
    if signs is not None:
        check_tensor(signs, "signs")
        if signs.shape != (size,):
            raise ArgumentError(f"signs has shape {tuple(signs.shape)}, not ({size},).")
        # Negating a row of the matrix is the same as negating that value of each run.
        matrix = signs.to(matrix)[:, None] * matrix
    # Autocast would lower the precision of the product. It does not know the meta device.
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        is_column_major = values.dim() == 2 and values.mT.is_contiguous()
        if is_column_major:
            # reshape() would copy it value by value. It is quicker to multiply a view of shape
            # [runs in a row, rows, size], and then move whole runs.
            runs_by_column = values.mT.unflatten(0, (x.shape[axis] // size, size)).mT
            runs = (runs_by_column @ matrix).transpose(0, 1)
        else:
            runs = values.reshape(-1, size) @ matrix
    return runs.reshape(values.shape).to(x.dtype).movedim(-1, axis)
