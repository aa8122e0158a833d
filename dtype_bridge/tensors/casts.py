"""Conversions by value, with no scales, and the packing of codes.

A code is the bit pattern of one value in a format of 8 bits or fewer. A `record` is the Format that
holds a type's bit fields and limits. FP4 pairs are torch's FP4 dtype, with two codes in each byte.
"""

import math

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors import storage
from dtype_bridge.tensors.kernels import backends, codec
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.storage import (
    FP4_PAIRS,
    WIDE_FLOATS,
    check_tensor,
    format_of,
    is_low_precision,
)

_INT64_MAX = 2**63 - 1
_FLOAT64_PRECISION = 53  # In bits.
_EXCESS_BITS = 64 - _FLOAT64_PRECISION


def _code_format(dtype: object) -> Format:
    """Returns the format of a type of 8 bits or fewer, and refuses any other."""
    record = format_of(dtype)
    if not is_low_precision(record):
        raise ArgumentError(f"Codes are numbers of 8 bits or fewer, not {record.name}. Use cast().")
    return record


def _check_bytes(tensor: Tensor, role: str) -> None:
    check_tensor(tensor, role)
    if tensor.dtype.itemsize != 1:
        raise ArgumentError(f"{role} must be bytes (uint8), but got {tensor.dtype}.")


def _is_stochastic(rounding: str, generator: torch.Generator | None) -> bool:
    """Returns whether `rounding` is "stochastic" rather than "nearest".

    It raises for any other name, and for a `generator` that comes with "nearest".
    """
    mode = rounding.strip().lower() if isinstance(rounding, str) else None
    if mode not in ("nearest", "stochastic"):
        raise ArgumentError(f'rounding is "nearest" or "stochastic", not {rounding!r}.')
    if mode == "nearest" and generator is not None:
        raise ArgumentError('A generator goes with rounding="stochastic".')
    return mode == "stochastic"


def seed_for(x: Tensor, rounding: str, generator: torch.Generator | None) -> Tensor | None:
    """Returns a seed for stochastic rounding, drawn with no device sync, or None for nearest.

    The seed is one int64 on the device of `x`. It raises for an unknown `rounding`, and for a
    `generator` that is of the wrong type or comes with "nearest".
    """
    if not _is_stochastic(rounding, generator):
        return None
    if generator is None:
        return torch.randint(2**62, (1,), device=x.device)
    if not isinstance(generator, torch.Generator):
        raise ArgumentError(f"generator must be a torch.Generator, not {generator!r:.80}.")
    seed = torch.randint(2**62, (1,), generator=generator, device=generator.device)
    # A copy to the CPU has to block, or the seed could be read before it has arrived.
    return seed.to(x.device, non_blocking=not x.is_cpu)


def _cast_job(record: Format, bits: int, count: int, saturate: bool = True) -> Job:
    """Returns the kernel job that converts `count` values as one row, with no scales.

    The codes have the format `record`, and each takes `bits` bits of memory.
    """
    return Job(
        record.name,
        bits,
        batch=1,
        rows=1,
        columns=count,
        block_rows=1,
        block_columns=count,
        saturate=saturate,
    )


def _encode(x: Tensor, record: Format, bits: int, saturate: bool, seed: Tensor | None) -> Tensor:
    """Returns the codes of `x` as uint8. Each takes `bits` bits, along the last axis.

    `bits` is 8 for one code in each byte, or 4 for pairs. With a `seed`, rounding is stochastic.
    """
    # The codes keep the memory order of x, with two exceptions. Pairs have to lie along the last
    # axis. And stochastic noise goes by position, which must not depend on the strides.
    keeps_memory_order = bits == 8 and seed is None
    order = storage.memory_order(x) if keeps_memory_order else list(range(x.dim()))
    # The kernel writes in this order of axes, and the result is permuted back at the end.
    x = _to_float(x).detach().permute(order)
    shape = x.shape if bits == 8 else (*x.shape[:-1], x.shape[-1] * bits // 8)
    data = x.new_empty(shape, dtype=torch.uint8)
    job = _cast_job(record, bits, x.numel(), saturate)
    backends.quantize(Buffers(x.contiguous(), data, seed=seed), job)  # It fills `data`.
    return data.permute(storage.inverse(order))


def _decode(
    data: Tensor, record: Format, bits: int, dtype: torch.dtype, packed_axis: int | None = None
) -> Tensor:
    """Returns the values of codes that take `bits` bits each, in the same order in memory.

    `bits` is 8, or 4 for FP4 pairs. Those lie along `packed_axis`, by default the axis with unit
    stride, which is twice as long in the result.
    """
    order = storage.memory_order(data)
    if bits < 8:
        pair_axis = storage.paired_axis(data, packed_axis)
        # The kernel unpacks along the last axis.
        order = [other for other in order if other != pair_axis] + [pair_axis]
    data = data.detach().view(torch.uint8).permute(order)
    shape = data.shape if bits == 8 else (*data.shape[:-1], data.shape[-1] * 8 // bits)
    values = data.new_empty(shape, dtype=dtype)
    job = _cast_job(record, bits, values.numel())
    backends.dequantize(Buffers(values, data.contiguous()), job)
    return values.permute(storage.inverse(order))


def _decoding_dtype(target: torch.dtype | None) -> torch.dtype:
    """Returns the dtype to decode codes to: `target` if it is in `WIDE_FLOATS`, else float32."""
    return target if target is not None and target in WIDE_FLOATS else torch.float32


def _rounded_to_odd(x: Tensor) -> Tensor:
    """Returns 64-bit integers as float64, rounded so that a second rounding is still correct.

    float64 holds 53 bits, so a value from 2**53 up loses its lowest 11. If any of those was set,
    the lowest bit that stays is set. A later rounding then cannot mistake the value for a tie.
    """
    signed = x.view(torch.int64)
    excess_mask = (1 << _EXCESS_BITS) - 1
    is_inexact = (signed & excess_mask) != 0
    rounded = (signed & ~excess_mask) | (is_inexact.long() << _EXCESS_BITS)
    fits_float64 = x.double().abs() < 2.0**_FLOAT64_PRECISION
    return torch.where(fits_float64, signed, rounded).view(x.dtype).double()


def _to_float(x: Tensor, decode_to: torch.dtype = torch.float32) -> Tensor:
    """Returns `x` in a float type of 16 bits or more, so that a later rounding is the only one.

    Codes of 8 bits or fewer become `decode_to`. Complex numbers are refused.
    """
    if x.dtype in WIDE_FLOATS:
        return x.resolve_neg()  # The kernels would not see a view's flag for lazy negation.
    record = format_of(x.dtype)
    if record.kind == "complex":
        raise ArgumentError(f"{x.dtype} has no real value. Convert `.real` or `.abs()`.")
    if is_low_precision(record):
        # A code takes 4 bits in FP4 pairs, and otherwise a whole byte.
        return _decode(x, record, 4 if x.dtype == FP4_PAIRS else 8, decode_to)
    # Only integers and bool are left. Up to 32 bits, the float type holds them exactly.
    if record.bits == 64:
        return _rounded_to_odd(x)
    return x.to(torch.float64 if record.bits == 32 else torch.float32)


def _to_integer(x: Tensor, record: Format, dtype: torch.dtype) -> Tensor:
    """Rounds and saturates to an integer type of 16 bits or more. NaN becomes 0.

    `record` is the format of the target `dtype`.
    """
    source = format_of(x.dtype)
    # float64 cannot hold every 64-bit integer, so these are clamped as integers. They are viewed as
    # int64, since torch has few operators for uint64.
    if source.kind == "int" and source.bits == 64:
        signed = x.view(torch.int64)
        if not source.is_signed:
            # Values of 2**63 and more read as negative.
            signed = signed.masked_fill(signed < 0, _INT64_MAX)
        return signed.clamp(record.min, min(record.max, _INT64_MAX)).to(dtype)
    nearest = _to_float(x).detach().double().nan_to_num(0).round()
    if record.bits < 64:
        return nearest.clamp(record.min, record.max).to(dtype)
    # The largest 64-bit integer is not a float64, so it is put in after the conversion.
    overflows = nearest >= float(record.max)
    in_range = nearest.masked_fill(overflows, 0).clamp(min=float(record.min)).to(dtype)
    bits_of_largest = _INT64_MAX if record.is_signed else -1  # As an int64, -1 has every bit set.
    return in_range.view(torch.int64).masked_fill(overflows, bits_of_largest).view(dtype)


def _to_high_precision(x: Tensor, record: Format, target: torch.dtype) -> Tensor:
    """Converts to bool, a complex type, or a float type of 16 bits or more.

    `record` is the format of `target`. Each value is rounded only once.
    """
    holds_codes = is_low_precision(format_of(x.dtype))
    # torch's own conversion is right for a bool or complex target, and from real to float64.
    if not holds_codes and record.kind != "float":
        return x.to(target)
    if not holds_codes and target == torch.float64 and not x.is_complex():
        return x.to(target)
    values = _to_float(x, _decoding_dtype(target))
    result = values.to(target)
    if values.dtype == torch.float64 and record.bits == 16:  # torch would round twice.
        # `to_float32` sets the lowest bit of an inexact value, so the copy cannot take it for a
        # tie. Writing through detach() keeps the gradient of `result`.
        result.detach().copy_(codec.to_float32(values.detach()))
    return result


def _round_stochastically(x: Tensor, record: Format, seed: Tensor) -> Tensor:
    """Returns `x` as float64, with each value rounded at random to a neighbour in `record`.

    It serves the formats that the kernels do not round stochastically: those of 16 bits or more,
    and those with no zero. Bool and complex are refused. The gradient passes through unchanged.
    """
    if record.kind not in ("float", "int"):
        raise ArgumentError(f"Stochastic rounding is to floats and integers, not to {record.name}.")
    x = _to_float(x)
    result = x.to(torch.float64, copy=True)
    noise = codec.noise(seed, x.shape)  # Uniform in [0, 1).
    # Writing through detach() changes the values of `result` and keeps its gradient.
    result.detach().copy_(codec.round_stochastically(x.detach(), record, noise))
    return result


def _torch_dtype_of(record: Format) -> torch.dtype:
    """Returns torch's dtype for a format, or raises with the way out if torch has none."""
    if record.name in storage.TORCH_DTYPES:
        return storage.TORCH_DTYPES[record.name]
    message = f"torch {torch.__version__} has no {record.name}."
    if is_low_precision(record):
        message += f' Get its codes with encode(x, "{record.name}").'
    raise NoEquivalentError(message)


def _check_pairs_fit(x: Tensor) -> None:
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ArgumentError(
            f"FP4 is packed in pairs along the last axis, which is odd in {tuple(x.shape)}. "
            'Pad it, or use encode(x, "fp4") or quantize(x, "fp4"), which take any shape.'
        )


def cast(
    x: Tensor,
    dtype: object,
    saturate: bool = True,
    *,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
    packed_axis: int | None = None,
) -> Tensor:
    """Converts by value, rounding to nearest even once, to any dtype that torch can hold.

    Into 8 bits or fewer, overflow gives the largest value; with `saturate=False` it gives infinity
    or NaN where the format has one. FP4 is packed in pairs, which halves the last axis.
    `rounding="stochastic"` takes one of the two neighbours at random, with no bias. If x is FP4
    and several of its axes have unit stride, `packed_axis` names that of the pairs.
    """
    check_tensor(x, "x")
    record = format_of(dtype)
    target = _torch_dtype_of(record)
    # Even with no change of dtype, saturating turns infinity into the largest finite value.
    clamps_infinity = saturate and is_low_precision(record) and record.has_infinity
    if x.dtype == target and not clamps_infinity:
        _is_stochastic(rounding, generator)  # Nothing is rounded, but a wrong option is refused.
        return x
    # FP4 is decoded first, since only this function knows its `packed_axis`.
    if x.dtype == FP4_PAIRS:
        x = _decode(
            x, format_of(x.dtype), bits=4, dtype=_decoding_dtype(target), packed_axis=packed_axis
        )
    # The seed is None for rounding to nearest. With one, the kernels round stochastically, but only
    # into formats of 8 bits or fewer that have a zero.
    seed = seed_for(x, rounding, generator)
    kernels_take_seed = is_low_precision(record) and record.has_zero
    if seed is not None and not kernels_take_seed:
        # The values then fit the format, so the conversion below rounds no further.
        x = _round_stochastically(x, record, seed)
        seed = None
    if target == FP4_PAIRS:
        _check_pairs_fit(x)
        return _encode(x, record, bits=4, saturate=saturate, seed=seed).view(target)
    if is_low_precision(record):
        return _encode(_to_float(x), record, bits=8, saturate=saturate, seed=seed).view(target)
    if record.kind == "int":
        return _to_integer(x, record, target)
    return _to_high_precision(x, record, target)


def encode(x: Tensor, dtype: object, saturate: bool = True) -> Tensor:
    """Returns the codes of `x` in any format of 8 bits or fewer, one uint8 for each value."""
    check_tensor(x, "x")
    return _encode(_to_float(x), _code_format(dtype), bits=8, saturate=saturate, seed=None)


def decode(codes: Tensor, dtype: object, out_dtype: object = torch.float32) -> Tensor:
    """Returns the values of codes, one in each byte. Bits above the format's own are ignored."""
    _check_bytes(codes, "codes")
    if codes.dtype == FP4_PAIRS:
        raise ArgumentError("These codes are packed in pairs. Use cast(), or unpack() them first.")
    target = storage.TORCH_DTYPES.get(format_of(out_dtype).name)
    values = _decode(codes, _code_format(dtype), bits=8, dtype=_decoding_dtype(target))
    return cast(values, out_dtype)


def _repacking_buffers(
    tensor: Tensor, role: str, code_bits: int, input_bits: int, output_bits: int
) -> tuple[Tensor, Tensor]:
    """Returns the input of `pack` or `unpack` as 2-D uint8, and an empty output for it.

    `pack` reads codes and writes bytes, so `input_bits` is `code_bits` and `output_bits` is 8.
    `unpack` swaps the two. Packing 4-bit codes of shape [2, 3, 8] gives buffers [6, 8] and [6, 4].

    It raises if the codes along the last axis do not fill whole bytes. `role` names the tensor in
    errors.
    """
    _check_bytes(tensor, role)
    if not isinstance(code_bits, int) or not 1 <= code_bits <= 8:
        raise ArgumentError(f"A code has 1 to 8 bits, but bits is {code_bits!r}.")
    # A pack is the fewest codes that fill whole bytes: four 6-bit codes fill three.
    bits_per_pack = storage.pack_size(code_bits) * code_bits
    multiple = bits_per_pack // input_bits
    if tensor.dim() == 0 or tensor.shape[-1] % multiple:
        raise ArgumentError(
            f"For {code_bits}-bit codes the last axis of {role} must be a multiple of {multiple}, "
            f"but the shape is {tuple(tensor.shape)}. Pad it with zeros."
        )
    row_count = math.prod(tensor.shape[:-1])
    width = tensor.shape[-1]
    rows = tensor.detach().view(torch.uint8).contiguous().view(row_count, width)
    return rows, rows.new_empty(row_count, width * input_bits // output_bits)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Packs the low `bits` of each byte along the last axis, the first code in the low bits."""
    rows, data = _repacking_buffers(codes, "codes", bits, input_bits=bits, output_bits=8)
    backends.pack(rows, data, bits)  # It fills `data`.
    return data.view(*codes.shape[:-1], data.shape[-1])


def unpack(data: Tensor, bits: int) -> Tensor:
    """Undoes `pack`, and returns one uint8 for each code."""
    rows, codes = _repacking_buffers(data, "data", bits, input_bits=8, output_bits=bits)
    if data.dtype == FP4_PAIRS and data.numel() and data.stride(-1) != 1:
        raise ArgumentError("These FP4 pairs do not lie along the last axis. Transpose them back.")
    backends.unpack(codes, rows, bits)  # It fills `codes`.
    return codes.view(*data.shape[:-1], codes.shape[-1])
