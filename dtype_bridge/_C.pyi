import enum
from collections.abc import Sequence
from typing import Any

INTERFACE: int
DEEPEST_SUM: int
HEAD_SIZE_STEP: int

class DataType(enum.Enum):
    FLOAT64 = 1
    FLOAT32 = 2
    TFLOAT32 = 3
    FLOAT16 = 4
    BFLOAT16 = 5
    FLOAT8_E4M3FN = 6
    FLOAT8_E5M2 = 7
    FLOAT8_E4M3FNUZ = 8
    FLOAT8_E5M2FNUZ = 9
    FLOAT8_E4M3 = 10
    FLOAT8_E4M3B11FNUZ = 11
    FLOAT8_E3M4 = 12
    FLOAT8_E8M0FNU = 13
    FLOAT8_E5M3FNU = 14
    FLOAT8_E4M3FNU = 15
    FLOAT6_E2M3FN = 16
    FLOAT6_E3M2FN = 17
    FLOAT4_E2M1FN = 18
    BOOL = 19
    INT128 = 20
    INT64 = 21
    INT32 = 22
    INT16 = 23
    INT8 = 24
    INT7 = 25
    INT6 = 26
    INT5 = 27
    INT4 = 28
    INT3 = 29
    INT2 = 30
    INT1 = 31
    UINT128 = 32
    UINT64 = 33
    UINT32 = 34
    UINT16 = 35
    UINT8 = 36
    UINT7 = 37
    UINT6 = 38
    UINT5 = 39
    UINT4 = 40
    UINT3 = 41
    UINT2 = 42
    UINT1 = 43
    COMPLEX128 = 44
    COMPLEX64 = 45
    COMPLEX32 = 46
    BCOMPLEX32 = 47

def formats() -> list[dict[str, Any]]: ...
def instruction_sets(supported_only: bool = True) -> list[str]: ...
def quantize(
    values: object,
    data: object,
    scale: object,
    zero_point: object,
    global_scale: object,
    seed: object,
    types: tuple[int, int, int],
    shape: tuple[int, int, int],
    block: tuple[int, int],
    bits: int,
    rule: str,
    find_global: bool,
    saturate: bool,
    swizzled: bool,
    threads: int,
    instruction_set: str,
) -> None: ...
def dequantize(
    values: object,
    data: object,
    scale: object,
    zero_point: object,
    global_scale: object,
    types: tuple[int, int, int],
    shape: tuple[int, int, int],
    block: tuple[int, int],
    bits: int,
    swizzled: bool,
    threads: int,
    instruction_set: str,
) -> None: ...
def normalize(
    x: object,
    residual: object,
    weight: object,
    bias: object,
    total: object,
    out: object,
    scale: object,
    global_scale: object,
    norm_types: tuple[int, int, int],
    types: tuple[int, int, int],
    rows: int,
    columns: int,
    block: int,
    rule: str,
    swizzled: bool,
    centers: bool,
    eps: float,
    threads: int,
    instruction_set: str,
) -> None: ...
def signature(tensors: list[Any], classes: tuple[type, ...]) -> bytes | None: ...
def memoized(
    function: Any, answers: dict[str, dict[int, Any]], default_library: str, traced_call: Any
) -> Any: ...
def repack(
    codes: object,
    data: object,
    rows: int,
    columns: int,
    bits: int,
    unpack: bool,
    threads: int,
    instruction_set: str,
) -> None: ...
def relabel(
    capsule: object, type: Sequence[int], shape: Sequence[int], strides: Sequence[int]
) -> object: ...
def multiplies(element: int, block_columns: int, instruction_set: str) -> bool: ...

class Multiplier:
    def __init__(
        self,
        formats: tuple[int, int],
        shape: tuple[int, int, int],
        block: tuple[int, int],
        zero_point: bool,
        levels: int,
        one_scale: bool,
        swizzled: bool,
    ) -> None: ...
    def run(
        self,
        x: object,
        weight: list[Any],
        expert: int,
        bias: object,
        out: object,
        types: tuple[int, int, int],
        rows: int,
        threads: int,
        instruction_set: str,
    ) -> bool: ...
    def arrange(
        self, x: object, type: int, rows: int, out: object, instruction_set: str
    ) -> None: ...
    def decode(
        self,
        weight: list[Any],
        expert: int,
        place: tuple[int, int, int, int],
        out: object,
        threads: int,
        instruction_set: str,
    ) -> None: ...
    def stride(self) -> int: ...

class IntegerMultiplier:
    def __init__(
        self,
        rows: int,
        depth: int,
        bits: int,
        group_depth: int,
        one_scale: bool,
        x_is_signed: bool,
        x_has_one_scale: bool,
    ) -> None: ...
    def multiply(
        self,
        x: list[Any],
        w: list[Any],
        bias: object,
        out: object,
        types: tuple[int, int],
        rows: int,
        threads: int,
        instruction_set: str,
    ) -> bool: ...
    def convolve(
        self,
        x: list[Any],
        w: list[Any],
        bias: object,
        out: object,
        out_scale: object,
        types: tuple[int, int],
        images: int,
        height: Sequence[int],
        width: Sequence[int],
        has_relu: bool,
        threads: int,
        instruction_set: str,
    ) -> bool: ...

class CacheLayout:
    def __init__(
        self,
        formats: tuple[int, int],
        shape: tuple[int, int, int],
        block: tuple[int, int],
        zero_point: bool,
        global_scale: bool,
        one_scale: bool,
    ) -> None: ...

class CacheAttention:
    def __init__(
        self,
        keys: CacheLayout,
        values: CacheLayout,
        batch: int,
        key_heads: int,
        group: int,
        queries: int,
        pages_per_sequence: int,
        causal: str,
        window: int,
        scale: float,
        softcap: float,
    ) -> None: ...
    def run(
        self,
        q: object,
        k: list[Any],
        v: list[Any],
        lengths: object,
        block_table: object,
        sinks: object,
        out: object,
        threads: int,
        instruction_set: str,
    ) -> None: ...
