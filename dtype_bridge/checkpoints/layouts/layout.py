"""How each writer lays out a quantized weight, and the one mechanism that reads and writes them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.checkpoints.shards import CheckpointError, Header
from dtype_bridge.tensors.casts import decode, pack, unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import (
    FP4_PAIRS,
    WIDE_FLOATS,
    as_bytes,
    ceil_div,
    format_of,
    packed_bytes,
)


class Layout(NamedTuple):
    """Each name is a suffix. The tensors of one weight share what comes before it."""

    data: str
    elements: Mapping[torch.dtype, str]  # By the dtype of the data.
    scale: str
    global_scale: str | None = None
    global_divides: bool = False
    zero_point: str | None = None
    # Integers packed into int32 words, offset by half their range, with the weight's shape beside.
    shape: str | None = None
    # The data is [..., N, K/32, 16], and the model's weight is [..., K, N].
    blocked: bool = False

    def name(self, stem: str) -> str:
        return stem if self.blocked else f"{stem}weight"

    def suffixes(self) -> list[str]:
        found = self.data, self.scale, self.global_scale, self.zero_point, self.shape
        return [suffix for suffix in found if suffix]


_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float8_e4m3fnuz: "e4m3fnuz"}
_FP4 = {torch.uint8: "e2m1", FP4_PAIRS: "e2m1"}
_ZERO = "weight_zero_point"

# compressed-tensors, whose plain FP8 is modelopt's too
BYTES = Layout("weight", _FP8 | {torch.int8: "int8"}, "weight_scale", zero_point=_ZERO)
WORDS = Layout(
    "weight_packed", {torch.int32: "int"}, "weight_scale", zero_point=_ZERO, shape="weight_shape"
)
NVFP4 = Layout("weight_packed", _FP4, "weight_scale", "weight_global_scale", global_divides=True)
MXFP4 = Layout("weight_packed", _FP4, "weight_scale")
LAYOUTS = (
    BYTES, WORDS, NVFP4, MXFP4,
    Layout("weight", _FP4, "weight_scale", "weight_scale_2"),  # modelopt
    Layout("weight", _FP8, "weight_scale_inv"),  # Hugging Face fp8. It too multiplies.
    Layout("weight", _FP8, "scale"),
    Layout("_blocks", _FP4, "_scales", blocked=True),  # gpt-oss
)  # fmt: skip
_SCALES = {torch.uint8: "e8m0", torch.float8_e8m0fnu: "e8m0", torch.float8_e4m3fn: "e4m3"}
_SCALES |= dict.fromkeys(WIDE_FLOATS, "float32")


def find_layout(name: str, headers: Mapping[str, Header]) -> tuple[Layout, str] | None:
    """The layout whose data this tensor is, and the stem of its names."""
    for layout in LAYOUTS:
        stem = name.removesuffix(layout.data)
        needed = filter(None, (layout.scale, layout.global_scale, layout.shape))
        if (
            stem != name
            and headers[name].dtype in layout.elements
            and all(stem + suffix in headers for suffix in needed)
        ):
            return layout, stem
    return None


def _block_size(size: int, count: int) -> int | None:
    """The extent of `count` blocks that cover `size`. At most one power of two fits."""
    if count in (1, size):
        return -1 if count == 1 else 1
    sizes = [2**n for n in range(1, size.bit_length())] + [size // max(count, 1)]
    return next((n for n in sizes if n and ceil_div(size, n) == count), None)


def _fits(block: tuple[int, ...], shape: tuple[int, ...], grid: tuple[int, ...]) -> bool:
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
        if claimed is not None and _fits(claimed.block, shape[-2:], grid):
            return claimed.block
        usual = {"e8m0": (32,), "e4m3": (16,)}.get(kind)
        if usual and scale.dim() > 1 and _fits(usual, shape[-2:], grid):
            return usual
        if scale.numel() == 1 or grid == (shape[-2], 1):
            return () if scale.numel() == 1 else (-1,)
        block = tuple(map(_block_size, shape[-2:], grid))
        if claimed is None and None not in block:
            return (128, 128) if _fits((128, 128), shape[-2:], grid) else block  # type: ignore[return-value]
    wanted = "no block size" if claimed is None else f"not the config's blocks of {claimed.block}"
    raise CheckpointError(f"Scales of shape {tuple(scale.shape)} on {shape} values fit {wanted}.")


def _flipped(data: Tensor, bits: int) -> Tensor:
    """Between packed offset integers and packed two's complement."""
    return data ^ (255 // (2**bits - 1) << bits - 1)


def _from_words(words: Tensor, bits: int, count: int) -> Tensor:
    return _flipped(words.contiguous().view(torch.uint8), bits)[..., : packed_bytes(count, bits)]


def _to_words(data: Tensor, bits: int, signed: bool) -> Tensor:
    data = _flipped(data, bits) if signed else data
    return torch.nn.functional.pad(data, (0, -data.shape[-1] % 4)).contiguous().view(torch.int32)


def _word_bits(shape: tuple[int, ...], words: Tensor, claimed: Scheme | None) -> int:
    fitting = [
        bits for bits in (2, 4, 8)
        if len(shape) > 1 and (*shape[:-1], ceil_div(shape[-1] * bits, 32)) == words.shape
    ]  # fmt: skip
    said = claimed and format_of(claimed.element).bits
    if said not in fitting and (len(fitting) != 1 or said not in (None, 2, 4, 8)):
        raise CheckpointError(
            f"{tuple(words.shape)} words are not {shape} values of exactly one of 2, 4 and 8 bits."
        )
    return said if said and said in fitting else fitting[0]


def assemble(
    layout: Layout,
    fetch: Callable[[str], Tensor | None],
    claimed: Scheme | None,
    dtype: torch.dtype,
) -> QuantizedTensor:
    """`fetch` gives the tensor with a suffix. `claimed` is what the config says of this layer."""
    names = layout.data, layout.scale, layout.global_scale, layout.zero_point, layout.shape
    data, scale, second, zero_point, sizes = [fetch(name) if name else None for name in names]
    assert data is not None and scale is not None
    element = layout.elements[data.dtype]
    if data.dim() < 2 + layout.blocked or data.numel() == 0:
        raise CheckpointError(f"A quantized weight cannot have shape {tuple(data.shape)}.")
    if layout.blocked:
        data = as_bytes(data).flatten(-2)
    shape = (*data.shape[:-1], data.shape[-1] * (2 if element == "e2m1" else 1))
    if sizes is not None:
        shape = tuple(map(int, sizes.reshape(-1).long()))
        bits = _word_bits(shape, data, claimed)
        element, data = f"int{bits}", _from_words(data, bits, shape[-1]).contiguous()
        if zero_point is not None and zero_point.dtype == torch.int32 and zero_point.dim() > 1:
            zero_point = unpack(_from_words(zero_point.mT, bits, shape[-2]), bits)[
                ..., : shape[-2]
            ].mT
        elif zero_point is not None:
            zero_point = zero_point.to(torch.int8).view(torch.uint8) & (2**bits - 1)
    kind = _SCALES.get(scale.dtype)
    if kind is None or (kind == "e4m3") != (second is not None):
        lack = " with no global scale" if kind == "e4m3" else ""
        raise CheckpointError(f"Its scales are {scale.dtype}{lack}, which no known layout has.")
    if claimed is not None and claimed.element != format_of(element).data_type:
        claimed = None
    block = _block(shape, scale, kind, claimed)
    if format_of(element).kind != "int":
        zero_point = None  # Floats are symmetric, though some writers store the zeros.
    elif claimed is not None and claimed.zero_point and zero_point is None:
        raise CheckpointError(
            "The config says that it is asymmetric, but its zero point is missing."
        )
    if second is not None:
        second = second.float().reciprocal() if layout.global_divides else second.float()
    q = QuantizedTensor(
        data, scale.float() if kind == "float32" else scale,
        Scheme(element, block, kind, second is not None, zero_point is not None),
        global_scale=second, zero_point=zero_point, shape=shape, dtype=dtype,
    )  # fmt: skip
    return q.mT if layout.blocked else q


def disassemble(layout: Layout, q: QuantizedTensor) -> dict[str, Tensor]:
    """The tensors of an [N, K] weight, by their suffixes."""
    element, narrow = format_of(q.scheme.element), format_of(q.scheme.scale)
    data, scale = as_bytes(q.data).contiguous(), q.scale if q.scheme.block else q.scale.reshape(1)
    if not narrow.has_zero:  # Only MX keeps E8M0 scales. float32 holds the others exactly.
        scale = as_bytes(scale) if q.scheme.block == (32,) else decode(as_bytes(scale), "e8m0")
    found = {layout.scale: scale}
    if layout.global_scale and q.global_scale is not None:
        found[layout.global_scale] = q.global_scale.reciprocal().reshape(1)
    if layout.shape:
        found[layout.data] = _to_words(data, element.bits, element.is_signed)
        found[layout.shape] = torch.tensor(q.shape, device="cpu")
    elif element.kind == "int":
        found[layout.data] = (data if element.is_signed else _flipped(data, 8)).view(torch.int8)
    else:
        found[layout.data] = data if element.bits < 8 else data.view(q.data.dtype)
    if layout.zero_point and q.zero_point is not None:
        codes = as_bytes(q.zero_point).reshape(scale.shape)
        if layout.shape and q.scheme.block:
            rows = torch.nn.functional.pad(codes.mT, (0, -len(codes) % 8))
            words = _to_words(pack(rows, element.bits), element.bits, element.is_signed)
            found[layout.zero_point] = words[:, : ceil_div(len(codes) * element.bits, 32)].mT
        else:
            half = 0 if element.is_signed else 2 ** (element.bits - 1)
            found[layout.zero_point] = (decode(codes, element.name) - half).to(torch.int8)
    return found
