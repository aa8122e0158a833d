"""Scaling schemes: what is stored for each value, and which values share a scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dtype_bridge.dtypes.errors import ArgumentError, UnknownTypeError, suggest
from dtype_bridge.dtypes.formats import FORMATS, DataType, Format
from dtype_bridge.dtypes.registry import is_text, named
from dtype_bridge.tensors.storage import format_of, is_low_precision

_BLOCK_SIZE_LIMIT = 2**48  # Beyond any tensor's size, and safe to add to in the kernels' int64.


def _is_block_size(size: object) -> bool:
    """Returns whether this is a positive int below the limit, or the -1 that means a whole axis."""
    return type(size) is int and (0 < size < _BLOCK_SIZE_LIMIT or size == -1)


def _block_sizes(block: int | Sequence[int] | None) -> tuple[int, ...]:
    """Returns a block as a checked tuple of sizes. (1, n) becomes (n,), which means the same."""
    if block is None:
        return ()
    sizes = tuple(block) if isinstance(block, Sequence) else (block,)
    if len(sizes) > 2 or not all(_is_block_size(size) for size in sizes):
        raise ArgumentError(f"A block is up to two sizes, each positive or -1, not {block!r}.")
    if len(sizes) == 2 and sizes[0] == 1:
        return sizes[1:]
    return sizes


def _check_element(element: Format) -> None:
    """Refuses a format that cannot hold a scheme's codes."""
    is_unsigned_float = element.is_scale  # Such as E8M0.
    if not is_low_precision(element) or is_unsigned_float or element.max < 1:
        raise ArgumentError(
            f"Elements are signed floats or integers of 8 bits or fewer that can hold 1, and "
            f"{element.name} is not. To change a dtype with no scale, use cast()."
        )


def _check_scale(scale: Format, global_scale: bool) -> None:
    """Refuses a format that cannot hold scales, and a global scale above one that needs none."""
    is_float32 = scale.name == "float32"
    is_8_bit_float = scale.kind == "float" and scale.bits == 8
    if not (is_float32 or is_8_bit_float):
        raise ArgumentError(f"Scales are float32 or 8-bit floats, not {scale.name}.")
    spans_float32 = is_float32 or not scale.has_zero  # The format with no zero is E8M0.
    if global_scale and spans_float32:
        raise ArgumentError(f"{scale.name} scales span float32 and take no global scale.")


def _check_zero_point(element: Format, scale: Format, zero_point: bool) -> None:
    """Refuses a zero point that these formats cannot have, and the lack of one that they need."""
    if zero_point:
        if element.kind != "int" or scale.name != "float32":
            raise ArgumentError("A zero point goes with integer elements and float32 scales.")
    elif not element.is_signed:
        raise ArgumentError(f"{element.name} holds no negative value. Pass zero_point=True.")


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """value = (code - zero_point) x scale x global_scale.

    `block` is the shape that shares a scale: `()` for the whole tensor, `32` for 32 values along
    the axis, `-1` for all of them, `(128, 128)` for a tile. Types are given in any spelling.
    """

    element: DataType
    block: tuple[int, ...]
    scale: DataType
    global_scale: bool
    zero_point: bool

    def __init__(
        self,
        element: object,
        block: int | Sequence[int] | None = (),
        scale: object = "float32",
        global_scale: bool = False,
        zero_point: bool = False,
    ) -> None:
        """Checks that the formats, the block and the two flags go together, or raises."""
        element_format = format_of(element)
        scale_format = format_of(scale)
        block_sizes = _block_sizes(block)
        _check_element(element_format)
        _check_scale(scale_format, global_scale)
        _check_zero_point(element_format, scale_format, zero_point)
        # The dataclass is frozen, so plain assignment would raise.
        object.__setattr__(self, "element", element_format.data_type)
        object.__setattr__(self, "block", block_sizes)
        object.__setattr__(self, "scale", scale_format.data_type)
        object.__setattr__(self, "global_scale", bool(global_scale))
        object.__setattr__(self, "zero_point", bool(zero_point))

    @property
    def name(self) -> str | None:
        """The name of the preset that this equals, if there is one."""
        return _NAMES.get(self)

    def __hash__(self) -> int:
        return hash(self.block)  # Part of every plan's key, and enums are slow to hash.

    def __str__(self) -> str:
        return self.name or repr(self)

    def __repr__(self) -> str:
        fields = to_fields(self)
        element = fields.pop("element")
        shown = "".join(f", {key}={value!r}" for key, value in fields.items() if value)
        return f"Scheme({element!r}{shown})"

    def __reduce__(self) -> tuple[type["Scheme"], tuple[object, ...]]:
        return Scheme, tuple(to_fields(self).values())


Scheme.__module__ = "dtype_bridge"  # The name that pickles hold.


def to_fields(scheme: Scheme) -> dict[str, Any]:
    """Returns the scheme in plain values, for storing. `Scheme(**fields)` reads them."""
    return {
        "element": format_of(scheme.element).name,
        "block": scheme.block,
        "scale": format_of(scheme.scale).name,
        "global_scale": scheme.global_scale,
        "zero_point": scheme.zero_point,
    }


def with_block(scheme: Scheme, block: int | Sequence[int]) -> Scheme:
    return Scheme(scheme.element, block, scheme.scale, scheme.global_scale, scheme.zero_point)


PRESETS = {
    "fp8": Scheme("e4m3"),
    "fp8_row": Scheme("e4m3", -1),
    "fp8_block": Scheme("e4m3", (128, 128)),
    "fp8_group": Scheme("e4m3", 128),
    "int8": Scheme("int8"),
    "int8_row": Scheme("int8", -1),
    "uint8": Scheme("uint8", zero_point=True),
    "int4_group": Scheme("int4", 128),
    "mxfp8": Scheme("e4m3", 32, "e8m0"),
    "mxfp6": Scheme("e2m3", 32, "e8m0"),
    "mxfp4": Scheme("e2m1", 32, "e8m0"),
    "nvfp4": Scheme("e2m1", 16, "e4m3", global_scale=True),
}
_NAMES = {scheme: name for name, scheme in PRESETS.items()}


def as_scheme(scheme: object) -> Scheme:
    """Returns the scheme for a Scheme, a preset's name, or a dtype, which is scaled per tensor."""
    if isinstance(scheme, Scheme):
        return scheme
    # `is_text` leaves out other libraries' dtypes that are subclasses of str.
    if isinstance(scheme, str) and is_text(scheme):
        key = scheme.strip().lower().replace("-", "_")
        if key in PRESETS:
            return PRESETS[key]
        if named(scheme) is None:  # It is not the name of a dtype either.
            raise UnknownTypeError(
                f"Unknown scheme {scheme!r}. {suggest(key, [*PRESETS, *FORMATS])}"
            )
    # It is a dtype. An unsigned integer needs a zero point to hold negative values.
    element = format_of(scheme)
    return Scheme(element.name, zero_point=element.kind == "int" and not element.is_signed)


def scale_rule_for(scheme: Scheme, rule: str | None, stochastic: bool = False) -> str:
    """Returns the rule by which scales are rounded, and refuses one that their format lacks.

    A `rule` of None asks for the default. Under `stochastic` rounding that is "up", if the scheme
    has 8-bit scales or zero points.
    """
    scale_format = format_of(scheme.scale)
    if stochastic and rule is None and (scale_format.bits == 8 or scheme.zero_point):
        return "up"  # The nearest scale may clip a block's largest value, which would bias it.
    # The first rule of each list is the default.
    if scale_format.name == "float32":
        rules = ["nearest"]
    elif scale_format.has_zero:
        rules = ["nearest", "search"]
    else:  # E8M0, whose scales are powers of two.
        rules = ["up", "floor", "even", "search"]
    chosen = rules[0] if rule is None else str(rule).strip().lower()
    if chosen not in rules:
        raise ArgumentError(
            f"{scheme} has {scale_format.name} scales, whose scale_rule is "
            f"{' or '.join(map(repr, rules))}, not {rule!r}."
        )
    return chosen


def can_be_static(scheme: Scheme | None) -> bool:
    """Returns whether the scheme has a scale for the whole tensor, which calibration can fix.

    That is a global scale, or the only scale of a scheme with no blocks. None gives False.
    """
    return scheme is not None and (scheme.global_scale or not scheme.block)
