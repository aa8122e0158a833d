"""What the layouts share: finding a weight's tensors, and its blocks from its scales.

A weight [N, K] has N outputs and K inputs. Its codes are its quantized values, before scaling. A
stem is what its tensors' names start with: "fc." for "fc.weight" and "fc.weight_scale".
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.stored import Header
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import FP4_PAIRS, WIDE_FLOATS, as_bytes, ceil_div, format_of

FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
FP4 = torch.uint8, FP4_PAIRS
_SCALE_FORMAT_BY_DTYPE = {
    torch.uint8: "e8m0",
    torch.float8_e8m0fnu: "e8m0",
    torch.float8_e4m3fn: "e4m3",
}
_SCALE_FORMAT_BY_DTYPE |= dict.fromkeys(WIDE_FLOATS, "float32")
_USUAL_BLOCKS = {"e8m0": (32,), "e4m3": (16,)}  # By the format of the scales.
USUAL_TILE = 128, 128  # The 2D block of FP8 weights, unless a config gives another.

# From the scheme that the config declares, and a layout's tensors in order, to the weight. One
# that no scheme can hold comes as its float32 values.
Read = Callable[..., QuantizedTensor | Tensor]


class Weight(NamedTuple):
    name: str  # As a model calls it.
    tensors: list[str | None]  # The arguments of `read`. An optional one may be absent.
    read: Read
    why_dequantized: str = ""  # Set if `read` gives values.


class WeightLayout(NamedTuple):
    """The tensors that a publisher stores for one weight. Their names share a stem."""

    suffixes: tuple[str, ...]  # That of the codes comes first.
    dtypes: Collection[torch.dtype]  # Of the codes.
    read: Read
    optional: tuple[str, ...] = ()
    leaf: str = "weight"  # The suffix of the weight's own name.

    def weight_at(self, stem: str, headers: Mapping[str, Header]) -> Weight | None:
        """Returns the weight whose tensors start with `stem`, such as "fc.".

        The result is None if a tensor that this layout needs is absent, or if the codes have
        another dtype than this layout's.
        """
        needed = [stem + suffix for suffix in self.suffixes]
        if not all(name in headers for name in needed):
            return None
        codes_name = needed[0]
        if headers[codes_name].dtype not in self.dtypes:
            return None
        optional_names = [stem + suffix for suffix in self.optional]
        optional = [name if name in headers else None for name in optional_names]
        return Weight(stem + self.leaf, [*needed, *optional], self.read)


def weights_in(headers: Mapping[str, Header], *layouts: WeightLayout) -> Iterator[Weight]:
    """Yields every weight that is stored in one of these layouts."""
    for layout in layouts:
        codes_suffix = layout.suffixes[0]
        stems = [name.removesuffix(codes_suffix) for name in headers if name.endswith(codes_suffix)]
        for stem in stems:
            if weight := layout.weight_at(stem, headers):
                yield weight


def _block_size(size: int, count: int) -> int | None:
    """Returns a block size that cuts an axis of `size` values into `count` blocks, or else None.

    -1 stands for the whole axis. A power of two is preferred, and at most one of those fits.
    """
    if count == 1:
        return -1
    if count == size:
        return 1
    powers_of_two = [2**exponent for exponent in range(1, size.bit_length())]
    # An even split is tried last. The last block may be short: 300 values in 3 blocks give 128.
    for extent in (*powers_of_two, size // max(count, 1)):
        if extent and ceil_div(size, extent) == count:
            return extent
    return None


def _gives_grid(block: tuple[int, ...], matrix: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    """Returns whether a matrix of shape `matrix`, cut into such blocks, has `grid` scales.

    For example, the block (32,) gives a matrix (8, 128) the grid (8, 4). An extent of -1 is a whole
    axis.
    """
    # As (height, width), the block (32,) is (1, 32), and the block () is the whole matrix.
    extents = (1, *block)[-2:] if block else (-1, -1)
    return grid == tuple(
        1 if extent == -1 else ceil_div(size, extent)
        for size, extent in zip(matrix, extents, strict=True)
    )


def _scale_grid(shape: tuple[int, ...], scale: Tensor) -> tuple[int, ...]:
    """Returns the rows and columns of one matrix's scales, for a weight of shape [..., N, K].

    A single scale gives (1, 1), and scales [..., N] give (N, 1). Others give their last two sizes.
    """
    if scale.numel() == 1:
        return 1, 1
    is_one_per_row = tuple(scale.shape) == shape[:-1]
    if is_one_per_row:
        rows = shape[-2] if scale.numel() else 1
        return rows, 1
    return tuple(scale.shape[-2:])


def _guessed_tile(matrix: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns a 2D block that cuts a matrix of shape `matrix` into `grid` blocks, or else None.

    Several may do so. 128 x 128 is preferred, and -1 stands for a whole axis.
    """
    height = _block_size(matrix[0], count=grid[0])
    width = _block_size(matrix[1], count=grid[1])
    if height is None or width is None:
        return None
    return USUAL_TILE if _gives_grid(USUAL_TILE, matrix, grid) else (height, width)


def _inferred_block(
    shape: tuple[int, ...], scale: Tensor, scale_format: str, declared: Scheme | None
) -> tuple[int, ...] | None:
    """Returns the block that the scales imply, or None. Where several fit, the config's is first.

    For example, scales [8, 4] on a weight of `shape` [8, 128] with E8M0 scales give (32,).
    A block of () is the whole tensor, and (-1,) is a row. `declared` is the config's scheme, if
    any.
    """
    matrix_shape = shape[-2:]
    scale_grid = _scale_grid(shape, scale)  # The rows and columns of one matrix's scales.
    if len(scale_grid) != 2:  # The scales have one axis, and are not one for each row.
        return None
    if declared is not None and _gives_grid(declared.block, matrix_shape, scale_grid):
        return declared.block
    usual = _USUAL_BLOCKS.get(scale_format)  # MX's 32 values, or NVFP4's 16.
    if usual and scale.dim() > 1 and _gives_grid(usual, matrix_shape, scale_grid):
        return usual
    if scale.numel() == 1:
        return ()
    is_one_per_row = scale_grid == (shape[-2], 1)
    if is_one_per_row:
        return (-1,)
    # Any other block is guessed only if there is no config for it to contradict.
    return _guessed_tile(matrix_shape, scale_grid) if declared is None else None


def _checked_block(
    shape: tuple[int, ...], scale: Tensor, scale_format: str, declared: Scheme | None
) -> tuple[int, ...]:
    """Returns the block that the scales imply. Raises if none fits."""
    block = _inferred_block(shape, scale, scale_format, declared)
    if block is not None:
        return block
    wanted = "no block size" if declared is None else f"not the config's blocks of {declared.block}"
    raise CheckpointError(f"Scales of shape {tuple(scale.shape)} on {shape} values fit {wanted}.")


def _checked_scale_format(scale: Tensor, has_global_scale: bool) -> str:
    """Returns "e8m0", "e4m3" or "float32", by the dtype of the scales.

    Raises for any other dtype. E4M3 scales must come with a global scale, and the others without.
    """
    scale_format = _SCALE_FORMAT_BY_DTYPE.get(scale.dtype)
    needs_global_scale = scale_format == "e4m3"  # As in NVFP4: E4M3 alone has too little range.
    if scale_format is None:
        raise CheckpointError(f"Its scales are {scale.dtype}, which no known layout has.")
    if needs_global_scale != has_global_scale:
        found = "a global scale" if has_global_scale else "no global scale"
        raise CheckpointError(
            f"Its scales are {scale.dtype} with {found}, which no known layout has."
        )
    return scale_format


def check_codes(data: Tensor, rank: int = 2) -> None:
    """Raises if the codes are empty, or have fewer than `rank` axes."""
    if data.dim() < rank or data.numel() == 0:
        raise CheckpointError(f"A quantized weight cannot have shape {tuple(data.shape)}.")


def quantized_from(
    declared: Scheme | None,
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    element: str | None = None,
    shape: tuple[int, ...] | None = None,
) -> QuantizedTensor:
    """Returns a weight from codes [..., N, K] and unswizzled scales that multiply.

    Bytes are taken for FP4 pairs, unless `element` says otherwise.

    `declared` is the config's scheme, if any. `shape` is the weight's, and by default follows from
    the codes: FP4 pairs [8, 64] give (8, 128). Raises if the tensors fit no scheme.
    """
    check_codes(data)
    # The scheme is put together from the element format, scale format, block and zero point.
    usual_element = "e2m1" if data.dtype in FP4 else data.dtype
    element_format = format_of(element or usual_element)
    shape = shape or (*data.shape[:-1], data.shape[-1] * 8 // element_format.bits)
    has_global_scale = global_scale is not None
    scale_format = _checked_scale_format(scale, has_global_scale)
    if declared is not None and declared.element != element_format.data_type:
        declared = None  # The config describes other codes, so its block says nothing of these.
    block = _checked_block(shape, scale, scale_format, declared)
    if element_format.kind != "int":
        zero_point = None  # Floats are symmetric, though some writers store the zeros.
    elif declared is not None and declared.zero_point and zero_point is None:
        raise CheckpointError(
            "The config says that it is asymmetric, but its zero point is missing."
        )
    has_zero_point = zero_point is not None
    scheme = Scheme(element_format.name, block, scale_format, has_global_scale, has_zero_point)
    return QuantizedTensor(
        as_bytes(data),
        scale.float() if scale_format == "float32" else scale,
        scheme,
        shape=shape,
        global_scale=None if global_scale is None else global_scale.float(),
        zero_point=zero_point,
    )
