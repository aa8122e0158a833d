"""What the layouts share: finding a weight's tensors, and its blocks from its scales."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import CheckpointError, Header
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import FP4_PAIRS, WIDE_FLOATS, as_bytes, ceil_div, format_of

FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
FP4 = torch.uint8, FP4_PAIRS
_SCALES = {torch.uint8: "e8m0", torch.float8_e8m0fnu: "e8m0", torch.float8_e4m3fn: "e4m3"}
_SCALES |= dict.fromkeys(WIDE_FLOATS, "float32")

# From the scheme that the config claims, and a layout's tensors in order, to the weight.
Read = Callable[..., QuantizedTensor]


class Weight(NamedTuple):
    name: str  # As a model calls it.
    tensors: list[str | None]  # The arguments of `read`. An optional one may be absent.
    read: Read


class WeightLayout(NamedTuple):
    """Each name is a suffix, the codes' first. One weight's tensors share what comes before."""

    suffixes: tuple[str, ...]
    dtypes: Collection[torch.dtype]  # Of the codes.
    read: Read
    optional: tuple[str, ...] = ()
    leaf: str = "weight"  # The suffix of the weight's own name.

    def weight_at(self, stem: str, headers: Mapping[str, Header]) -> Weight | None:
        needed = [stem + suffix for suffix in self.suffixes]
        if (
            not all(name in headers for name in needed)
            or headers[needed[0]].dtype not in self.dtypes
        ):
            return None
        optional = [stem + suffix if stem + suffix in headers else None for suffix in self.optional]
        return Weight(stem + self.leaf, [*needed, *optional], self.read)


def weights_in(headers: Mapping[str, Header], *layouts: WeightLayout) -> Iterator[Weight]:
    for layout in layouts:
        stems = [
            n.removesuffix(layout.suffixes[0]) for n in headers if n.endswith(layout.suffixes[0])
        ]
        yield from filter(None, (layout.weight_at(stem, headers) for stem in stems))


def _block_size(size: int, count: int) -> int | None:
    """The extent of `count` blocks that cover `size`. At most one power of two fits."""
    if count in (1, size):
        return -1 if count == 1 else 1
    sizes = [2**n for n in range(1, size.bit_length())] + [size // max(count, 1)]
    return next((n for n in sizes if n and ceil_div(size, n) == count), None)


def fits(block: tuple[int, ...], shape: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    extents = (1, *block)[-2:] if block else (-1, -1)
    return grid == tuple(
        1 if e == -1 else ceil_div(n, e) for n, e in zip(shape, extents, strict=True)
    )


def _block(
    shape: tuple[int, ...], scale: Tensor, kind: str, claimed: Scheme | None
) -> tuple[int, ...]:
    """A grid fits several block sizes where the weight is ragged, so the config is asked first."""
    lone = scale.numel() == 1 or tuple(scale.shape) == shape[:-1]
    grid = ((scale.numel() > 1 and shape[-2]) or 1, 1) if lone else tuple(scale.shape[-2:])
    if len(grid) == 2:
        if claimed is not None and fits(claimed.block, shape[-2:], grid):
            return claimed.block
        usual = {"e8m0": (32,), "e4m3": (16,)}.get(kind)
        if usual and scale.dim() > 1 and fits(usual, shape[-2:], grid):
            return usual
        if scale.numel() == 1 or grid == (shape[-2], 1):
            return () if scale.numel() == 1 else (-1,)
        block = tuple(map(_block_size, shape[-2:], grid))
        if claimed is None and None not in block:
            return (128, 128) if fits((128, 128), shape[-2:], grid) else block  # type: ignore[return-value]
    wanted = "no block size" if claimed is None else f"not the config's blocks of {claimed.block}"
    raise CheckpointError(f"Scales of shape {tuple(scale.shape)} on {shape} values fit {wanted}.")


def check_codes(data: Tensor, rank: int = 2) -> None:
    if data.dim() < rank or data.numel() == 0:
        raise CheckpointError(f"A quantized weight cannot have shape {tuple(data.shape)}.")


def quantized_from(
    claimed: Scheme | None,
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    element: str | None = None,
    shape: tuple[int, ...] | None = None,
) -> QuantizedTensor:
    """Codes [..., N, K] with plain scales that multiply. Bytes are FP4 pairs unless told."""
    check_codes(data)
    record = format_of(element or ("e2m1" if data.dtype in FP4 else data.dtype))
    shape = shape or (*data.shape[:-1], data.shape[-1] * 8 // record.bits)
    kind = _SCALES.get(scale.dtype)
    if kind is None or (kind == "e4m3") != (global_scale is not None):
        lack = " with no global scale" if kind == "e4m3" else ""
        raise CheckpointError(f"Its scales are {scale.dtype}{lack}, which no known layout has.")
    if claimed is not None and claimed.element != record.data_type:
        claimed = None
    block = _block(shape, scale, kind, claimed)
    if record.kind != "int":
        zero_point = None  # Floats are symmetric, though some writers store the zeros.
    elif claimed is not None and claimed.zero_point and zero_point is None:
        raise CheckpointError(
            "The config says that it is asymmetric, but its zero point is missing."
        )
    scheme = Scheme(record.name, block, kind, global_scale is not None, zero_point is not None)
    return QuantizedTensor(
        as_bytes(data), scale.float() if kind == "float32" else scale, scheme, shape=shape,
        global_scale=None if global_scale is None else global_scale.float(), zero_point=zero_point,
    )  # fmt: skip
