"""Conversions by value, with no scales, and the packing of codes."""

import math

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors import storage
from dtype_bridge.tensors.kernels import backends, codec
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.storage import FP4_PAIRS, WIDE_FLOATS, check_tensor, format_of, is_narrow


def _narrow_format(dtype: object) -> Format:
    record = format_of(dtype)
    if not is_narrow(record):
        raise ArgumentError(f"Codes are numbers of 8 bits or fewer, not {record.name}. Use cast().")
    return record


def _check_bytes(tensor: Tensor, role: str) -> None:
    check_tensor(tensor, role)
    if tensor.dtype.itemsize != 1:
        raise ArgumentError(f"{role} must be bytes (uint8), but got {tensor.dtype}.")


def seed_for(x: Tensor, rounding: str, generator: torch.Generator | None) -> Tensor | None:
    """The seed of stochastic rounding, drawn without a device sync. None rounds to nearest."""
    word = rounding.strip().lower() if isinstance(rounding, str) else None
    if word == "nearest" and generator is None:
        return None
    if word == "nearest":
        raise ArgumentError('A generator goes with rounding="stochastic".')
    if word != "stochastic":
        raise ArgumentError(f'rounding is "nearest" or "stochastic", not {rounding!r}.')
    if generator is None:
        return torch.randint(2**62, (1,), device=x.device)
    if not isinstance(generator, torch.Generator):
        raise ArgumentError(f"generator must be a torch.Generator, not {generator!r:.80}.")
    seed = torch.randint(2**62, (1,), generator=generator, device=generator.device)
    return seed.to(x.device, non_blocking=not x.is_cpu)


def _encode(x: Tensor, record: Format, bits: int, saturate: bool, seed: Tensor | None) -> Tensor:
    # The noise follows the index, so a stochastic result does not depend on the strides.
    order = storage.memory_order(x) if bits == 8 and seed is None else list(range(x.dim()))
    x = to_wide_float(x).detach().permute(order)
    shape = x.shape if bits == 8 else (*x.shape[:-1], x.shape[-1] * bits // 8)
    data = x.new_empty(shape, dtype=torch.uint8)
    job = Job(record.name, bits, 1, 1, x.numel(), 1, x.numel(), saturate=saturate)
    backends.quantize(Buffers(x.contiguous(), data, seed=seed), job)
    return data.permute(storage.inverse(order))


def _decode(data: Tensor, record: Format, bits: int, dtype: torch.dtype) -> Tensor:
    order = storage.memory_order(data)
    if bits < 8:
        axis = storage.paired_axis(data)
        order = [other for other in order if other != axis] + [axis]
    data = data.detach().view(torch.uint8).permute(order)
    shape = data.shape if bits == 8 else (*data.shape[:-1], data.shape[-1] * 8 // bits)
    values = data.new_empty(shape, dtype=dtype)
    job = Job(record.name, bits, 1, 1, values.numel(), 1, values.numel())
    backends.dequantize(Buffers(values, data.contiguous()), job)
    return values.permute(storage.inverse(order))


def to_wide_float(x: Tensor, narrow_to: torch.dtype = torch.float32) -> Tensor:
    """`x` in a float type of 16 bits or more, so that a later rounding is the only one."""
    if x.dtype in WIDE_FLOATS:
        return x.resolve_neg()
    record = format_of(x.dtype)
    if record.kind == "complex":
        raise ArgumentError(f"{x.dtype} has no real value. Convert `.real` or `.abs()`.")
    if is_narrow(record):
        return _decode(x, record, 4 if x.dtype == FP4_PAIRS else 8, narrow_to)
    if record.bits < 64:
        return x.to(torch.float64 if record.bits == 32 else torch.float32)
    # Past 53 bits, rounds to odd.
    bits = x.view(torch.int64)
    odd = (bits & ~0x7FF) | ((bits & 0x7FF != 0).long() << 11)
    return torch.where(x.double().abs() < 2.0**53, bits, odd).view(x.dtype).double()


def _to_wide_integer(x: Tensor, record: Format, dtype: torch.dtype) -> Tensor:
    source = format_of(x.dtype)
    if source.kind == "int" and source.bits == 64:
        bits = x.view(torch.int64)
        bits = bits if source.is_signed else bits.masked_fill(bits < 0, 2**63 - 1)
        return bits.clamp(record.min, min(record.max, 2**63 - 1)).to(dtype)
    nearest = to_wide_float(x).detach().double().nan_to_num(0).round()
    if record.bits < 64:
        return nearest.clamp(record.min, record.max).to(dtype)
    # The largest 64-bit integer is not a float64.
    past = nearest >= float(record.max)
    inside = nearest.masked_fill(past, 0).clamp(min=float(record.min)).to(dtype).view(torch.int64)
    return inside.masked_fill(past, 2**63 - 1 if record.is_signed else -1).view(dtype)


def _rounded_at_random(x: Tensor, record: Format, seed: Tensor) -> Tensor:
    """For the formats that the kernels do not round stochastically. The gradient passes through."""
    if record.kind not in ("float", "int"):
        raise ArgumentError(f"Stochastic rounding is to floats and integers, not to {record.name}.")
    x = to_wide_float(x)
    result = x.to(torch.float64, copy=True)
    result.detach().copy_(
        codec.round_stochastically(x.detach(), record, codec.noise(seed, x.shape))
    )
    return result


def cast(
    x: Tensor,
    dtype: object,
    saturate: bool = True,
    *,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Converts by value, rounding to nearest even once, to any dtype that torch can hold.

    Into 8 bits or fewer, overflow gives the largest value; with `saturate=False` it gives infinity
    or NaN where the format has one. FP4 is packed in pairs, which halves the last axis.
    `rounding="stochastic"` takes one of the two neighbours at random, with no bias.
    """
    check_tensor(x, "x")
    record = format_of(dtype)
    target = storage.TORCH_DTYPES.get(record.name)
    if target is None:
        way_out = f' Get its codes with encode(x, "{record.name}").' if is_narrow(record) else ""
        raise NoEquivalentError(f"torch {torch.__version__} has no {record.name}.{way_out}")
    if x.dtype == target and not (saturate and is_narrow(record) and record.has_infinity):
        return x
    seed = seed_for(x, rounding, generator)
    if seed is not None and not (is_narrow(record) and record.has_zero):
        x, seed = _rounded_at_random(x, record, seed), None
    if target == FP4_PAIRS:
        if x.dim() == 0 or x.shape[-1] % 2:
            raise ArgumentError(
                f"FP4 is packed in pairs along the last axis, which is odd in {tuple(x.shape)}. "
                'Pad it, or use encode(x, "fp4") or quantize(x, "fp4"), which take any shape.'
            )
        return _encode(x, record, 4, saturate, seed).view(target)
    if is_narrow(record):
        return _encode(to_wide_float(x), record, 8, saturate, seed).view(target)
    if record.kind == "int":
        return _to_wide_integer(x, record, target)
    if not is_narrow(format_of(x.dtype)) and record.kind != "float":
        return x.to(target)
    if target == torch.float64 and not (x.is_complex() or is_narrow(format_of(x.dtype))):
        return x.to(target)
    wide = to_wide_float(x, target if target in WIDE_FLOATS else torch.float32)
    result = wide.to(target)
    if wide.dtype == torch.float64 and record.bits == 16:  # torch would round twice.
        result.detach().copy_(codec.to_float32(wide.detach()))
    return result


def encode(x: Tensor, dtype: object, saturate: bool = True) -> Tensor:
    """The codes of `x` in any format of 8 bits or fewer, one uint8 for each value."""
    check_tensor(x, "x")
    return _encode(to_wide_float(x), _narrow_format(dtype), 8, saturate, None)


def decode(codes: Tensor, dtype: object, out_dtype: object = torch.float32) -> Tensor:
    """The values of codes, one in each byte. Bits above the format's own are ignored."""
    _check_bytes(codes, "codes")
    if codes.dtype == FP4_PAIRS:
        raise ArgumentError("These codes are packed in pairs. Use cast(), or unpack() them first.")
    target = storage.TORCH_DTYPES.get(format_of(out_dtype).name)
    direct = target if target is not None and target in WIDE_FLOATS else torch.float32
    return cast(_decode(codes, _narrow_format(dtype), 8, direct), out_dtype)


def _rows(tensor: Tensor, role: str, bits: int, old: int, new: int) -> tuple[Tensor, Tensor]:
    """The tensor as contiguous rows of `old`-bit fields, and room for them in `new`-bit fields."""
    _check_bytes(tensor, role)
    if not isinstance(bits, int) or not 1 <= bits <= 8:
        raise ArgumentError(f"A code has 1 to 8 bits, but bits is {bits!r}.")
    multiple = storage.pack_size(bits) * bits // old
    if tensor.dim() == 0 or tensor.shape[-1] % multiple:
        raise ArgumentError(
            f"For {bits}-bit codes the last axis of {role} must be a multiple of {multiple}, "
            f"but the shape is {tuple(tensor.shape)}. Pad it with zeros."
        )
    count, width = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    rows = tensor.detach().view(torch.uint8).contiguous().view(count, width)
    return rows, rows.new_empty(count, width * old // new)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Packs the low `bits` of each byte along the last axis, the first code in the low bits."""
    rows, data = _rows(codes, "codes", bits, bits, 8)
    backends.pack(rows, data, bits)
    return data.view(*codes.shape[:-1], data.shape[-1])


def unpack(data: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`: one uint8 for each code."""
    rows, codes = _rows(data, "data", bits, 8, bits)
    if data.dtype == FP4_PAIRS and storage.paired_axis(data) != data.dim() - 1:
        raise ArgumentError("These FP4 pairs do not lie along the last axis. Transpose them back.")
    backends.unpack(codes, rows, bits)
    return codes.view(*data.shape[:-1], codes.shape[-1])
