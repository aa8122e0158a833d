"""The number formats, copied once from the C++ header so that torch.compile can read them."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.native import extension

__all__ = ["CODES", "FORMATS", "DataType", "Format"]

if TYPE_CHECKING:
    from dtype_bridge._C import DataType
else:
    DataType = extension.DataType


@dataclass(frozen=True)
class Format:
    """A number format. The limits of a complex format are those of one component."""

    data_type: DataType
    name: str
    kind: str  # "float", "int", "bool" or "complex"
    bits: int
    is_signed: bool
    exponent_bits: int
    mantissa_bits: int
    bias: int
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    eps: float
    has_nan: bool
    has_infinity: bool
    has_zero: bool
    has_negative_zero: bool

    @property
    def is_scale(self) -> bool:
        """Whether this is an unsigned float, such as E8M0: a format for scales, not for values."""
        return self.kind == "float" and not self.is_signed

    @property
    def is_fp8(self) -> bool:
        """Whether this is an 8-bit float for values. Scale formats are not."""
        return self.kind == "float" and self.bits == 8 and self.is_signed

    def nbytes(self, shape: int | Iterable[int]) -> int:
        """Returns the bytes that values of this shape take, packed end to end."""
        given = shape if isinstance(shape, Iterable) else [shape]
        sizes = [operator.index(size) for size in given]
        if any(size < 0 for size in sizes):
            raise ArgumentError(f"A shape has no negative sizes, but got {tuple(sizes)}.")
        return (math.prod(sizes) * self.bits + 7) // 8


def _format(row: dict[str, Any]) -> Format:
    """Returns the Format for a row of the C++ table. The row's codes go to `CODES` instead."""
    fields = {key: value for key, value in row.items() if key != "codes"}
    if row["kind"] == "int":  # The header's limits are doubles, which round past 53 bits.
        magnitude_bits = row["bits"] - 1 if row["is_signed"] else row["bits"]
        fields["max"] = 2**magnitude_bits - 1
        fields["min"] = -(2**magnitude_bits) if row["is_signed"] else 0
    return Format(name=row["data_type"].name.lower(), **fields)


_ROWS = extension.formats()
FORMATS = {record.name: record for record in map(_format, _ROWS)}
# format name -> library -> the integer code of the format there
CODES: dict[str, dict[str, int]] = {row["data_type"].name.lower(): row["codes"] for row in _ROWS}
