"""The few PTX instructions that our inline assembly uses, as NVIDIA's manual defines them."""

import re

import ml_dtypes
import numpy as np

PTX_TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def _halves(word):
    return [
        (word >> shift & 0xFFFF).astype(np.uint16).view(ml_dtypes.bfloat16).astype(np.float64)
        for shift in (0, 16)
    ]


def _word(low, high):
    low, high = (
        half.astype(ml_dtypes.bfloat16).view(np.uint16).astype(np.int64) for half in (low, high)
    )
    return low | high << 16


def _permute(a, b, selector):
    """Each nibble picks a byte of b:a. With its top bit set, it spreads that byte's sign."""
    result = 0
    for place in range(4):
        nibble = int(selector[0]) >> 4 * place & 15
        byte = (b if nibble & 4 else a) >> 8 * (nibble & 3) & 255
        result |= ((byte >> 7) * 255 if nibble & 8 else byte) << 8 * place
    return result


def _logic(a, b, c, table):
    result = 0
    for row in range(8):
        if int(table[0]) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _decoded_pair(kind, pair):
    bits = 4 if kind == "e2m1" else 8
    codes = [(pair >> shift & (2**bits - 1)).astype(np.uint8) for shift in (0, bits)]
    return _word(*[code.view(PTX_TYPES[kind]).astype(np.float64) for code in codes])


def _encoded_pair(kind, high, low):
    record = ml_dtypes.finfo(PTX_TYPES[kind])

    def code_of(bits):
        values = bits.astype(np.uint32).view(np.float32)
        codes = values.clip(-float(record.max), float(record.max)).astype(PTX_TYPES[kind])
        return np.where(np.isnan(values), 2 ** (record.bits - 1) - 1, codes.view(np.uint8)).astype(
            np.int64
        )

    return code_of(low) | code_of(high) << (4 if kind == "e2m1" else 8)


def _fma(*words):
    return _word(*[a * b + c for a, b, c in zip(*map(_halves, words), strict=True)])


INSTRUCTIONS = {
    r"mov\.b\d+": lambda a: a,
    r"and\.b\d+": np.bitwise_and,
    r"shl\.b\d+": np.left_shift,
    r"shr\.u32": np.right_shift,
    r"mul\.lo\.u\d+": np.multiply,
    r"max\.u32": np.maximum,
    r"prmt\.b32": _permute,
    r"lop3\.b32": _logic,
    r"fma\.rn\.bf16x2": _fma,
    r"cvt\.rn\.bf16x2\.(e\dm\d)x2": _decoded_pair,
    r"cvt\.rn\.satfinite\.(e\dm\d)x2\.f32": _encoded_pair,
}


def _execute(text, registers, widths):
    """Every register is an array of int64, with one entry for each use of the assembly."""
    count = len(next(iter(registers.values())))

    def read(operand):
        if operand.startswith("{"):
            names = re.findall(r"[\w$]+", operand)
            return sum(
                registers[name] << 32 // len(names) * place for place, name in enumerate(names)
            )
        return registers[operand] if operand in registers else np.full(count, int(operand, 0))

    for statement in filter(None, map(str.strip, text.strip().removeprefix("{").split(";"))):
        if statement == "}":
            continue
        name, _, rest = statement.partition(" ")
        if name == ".reg":
            kind, _, declared = rest.partition(" ")
            widths |= dict.fromkeys(declared.replace(" ", "").split(","), int(kind[2:]))
            continue
        target, *sources = re.findall(r"\{.*?\}|[\w$]+", rest)
        match, function = next(
            (match, f)
            for pattern, f in INSTRUCTIONS.items()
            if (match := re.fullmatch(pattern, name))
        )
        value = function(*match.groups(), *map(read, sources))
        for register in re.findall(r"[\w$]+", target):
            registers[register] = value & (2 ** widths[register] - 1)
            value = value >> widths[register]


def run(text, constraints, arrays, out_dtypes, pack):
    """As `tl.inline_asm_elementwise`: `pack` elements at a time, packed into 32-bit registers."""
    sizes = [2 if constraint.endswith("h") else 4 for constraint in constraints.split(",")]
    widths = {f"${number}": 8 * size for number, size in enumerate(sizes)}
    number, registers = constraints.count("="), {}
    for array in arrays:
        size = min(4, array.itemsize * pack)
        words = np.ascontiguousarray(array).reshape(-1, pack).view(f"u{size}")
        for column in words.T:
            assert sizes[number] == size, "an operand does not fill its register"
            registers[f"${number}"], number = column.astype(np.int64), number + 1
    _execute(text, registers, widths)
    results, number = [], 0
    for dtype in map(np.dtype, out_dtypes):
        size = min(4, dtype.itemsize * pack)
        columns = [registers[f"${number + n}"] for n in range(dtype.itemsize * pack // size)]
        number += len(columns)
        results.append(np.stack(columns, 1).astype(f"u{size}").view(dtype).reshape(arrays[0].shape))
    return results
