import functools
import itertools
import threading
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import (
    NARROW,
    assert_same_values,
    python,
    raw,
    threads,
    using,
)
from hypothesis import given
from hypothesis import strategies as st
from quantized_samples import (
    seeded,
)
from strategies import tensors

import dtype_bridge as db
from dtype_bridge.tensors.casts import seed_for
from dtype_bridge.tensors.kernels import codec, reference


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (1e30, "e4m3", 448),
        (1e30, "e5m2", 57344),
        (1.0625 + 2**-40, "e4m3", 1.125),
        (1.25, "e8m0", 2),
        (0, "e8m0", 2**-127),
        (1 + 2**-8 + 2**-40, "bf16", 1 + 2**-7),
        (1 + 2**-11 + 2**-40, "fp16", 1 + 2**-10),
        (1e300, "bf16", torch.inf),
        (2.5, "int32", 2),
        (-3.5, "int16", -4),
        (1e30, "int32", 2**31 - 1),
        (-5, "uint16", 0),
        (torch.nan, "int64", 0),
        (300, "int8", 127),
        (-9, "int4", -8),
        (0.1, "bool", 1),
    ],
)
def test_known_values(value, dtype, expected):
    result = db.cast(f64(value), dtype)
    assert result.dtype == db.library_type(dtype, "torch")
    assert db.cast(result, torch.float64).item() == expected


def test_known_bytes():
    assert raw(db.cast(torch.tensor([1.0, 6.0]), "fp4")).tolist() == [0x72]
    for name in ("e4m3fnuz", "e5m2fnuz"):
        assert raw(db.cast(torch.tensor([-1e-30]), name)).tolist() == [0]
    assert db.pack(torch.tensor([1, 2, 3, 4], dtype=torch.uint8), 6).tolist() == [0x81, 0x30, 0x10]
    assert db.pack(db.encode(torch.tensor([1, -2]), "int4"), 4).tolist() == [0xE1]


def test_64_bit_integers_round_once_and_saturate():
    big = torch.tensor([2**60 + 2**52 + 1, -(2**60) - 2**52 - 1, 2**60 + 1])
    assert db.cast(big, "bf16").tolist() == [2**60 + 2**53, -(2**60) - 2**53, 2**60]
    assert db.encode(big, "e8m0")[2] == 127 + 61
    assert db.cast(big, "int32").tolist() == [2**31 - 1, -(2**31), 2**31 - 1]
    assert db.cast(f64(1e30, -1e30), "int64").tolist() == [2**63 - 1, -(2**63)]
    unsigned = db.cast(f64(1e30, -1, 2**63), "uint64")
    assert unsigned.tolist() == [2**64 - 1, 0, 2**63]
    assert db.cast(unsigned, "int64").tolist() == [2**63 - 1, 0, 2**63 - 1]
    assert Fraction(db.cast(unsigned, "fp32")[0].item()) == 2**64


def test_infinity_saturates_even_within_one_format():
    x = torch.tensor([torch.inf]).to(torch.float8_e5m2)
    assert db.cast(x, "e5m2").float().item() == 57344
    assert db.cast(x, "e5m2", saturate=False).float().item() == torch.inf


def test_fp4_pairs_follow_the_unit_stride():
    x = torch.tensor([[0, 0.5, 1, 1.5], [2, 3, 4, 6], [-1, -2, -3, -4]])
    pairs = db.cast(x, "fp4")
    assert pairs.shape == (3, 2)
    assert torch.equal(db.cast(pairs.mT, "fp32"), x.mT)
    assert torch.equal(db.cast(pairs[1:, 1:], "fp32"), x[1:, 2:])
    assert torch.equal(db.cast(db.cast(x.mT.contiguous().mT, "fp4"), "e4m3").float(), x)


def test_the_packed_axis_of_a_pointwise_convolutions_weight_is_never_guessed():
    values = torch.tensor([[0, 0.5, 1, 1.5], [2, 3, 4, 6]])
    pairs = db.cast(values, "fp4")[..., None, None]
    for read in functools.partial(db.cast, dtype="fp32"), db.to_numpy:
        with pytest.raises(db.ArgumentError, match="packed_axis="):
            read(pairs)
        assert read(pairs, packed_axis=1).tolist() == values[..., None, None].tolist()


def test_the_memory_format_is_kept():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert db.cast(x, "fp8").stride() == db.cast(db.cast(x, "fp8"), "bf16").stride() == x.stride()


@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (4, 0)])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_empty_and_scalar_tensors(shape, device):
    x = torch.ones(shape, device=device)
    for dtype in ["fp8", "int4"] + ["fp4"] * bool(shape):
        back = db.cast(db.cast(x, dtype), "fp32")
        assert (back.shape, back.device) == (x.shape, x.device)
        assert device == "meta" or torch.equal(back, x)


def test_views_that_negate_lazily_are_read_by_value():
    x = torch.tensor([1 + 2j]).conj().imag
    assert db.cast(x, "fp8").float().item() == db.quantize(x, "mxfp8").dequantize().item() == -2


def test_wide_casts_keep_the_gradient():
    x = f64(1.5).requires_grad_()
    db.cast(x, "bf16").sum().backward()
    assert x.grad.item() == 1


@pytest.mark.slow
@pytest.mark.native
@given(tensors(), st.sampled_from(NARROW), st.booleans())
def test_native_casts_equal_the_reference(instruction_set, x, name, saturate):
    codes = db.encode(x, name, saturate)
    values = db.decode(codes, name, x.dtype)
    with using(reference):
        assert torch.equal(codes, db.encode(x, name, saturate))
        assert_same_values(values, db.decode(codes, name, x.dtype))


@pytest.mark.native
@pytest.mark.parametrize(
    ("bits", "columns"),
    [*[(bits, columns) for bits in range(1, 9) for columns in (8, 72)], (4, 40_000), (6, 40_000)],
)
def test_packing_is_little_endian(instruction_set, bits, columns):
    codes = torch.randint(0, 256, (columns, 3), dtype=torch.uint8).mT
    each = np.unpackbits(codes.numpy()[..., None], axis=-1, bitorder="little")[..., :bits]
    expected = torch.from_numpy(np.packbits(each.reshape(3, -1), axis=-1, bitorder="little"))
    for pack, unpack in ((db.pack, db.unpack), (codec.pack, codec.unpack)):
        assert torch.equal(pack(codes, bits), expected)
        assert torch.equal(unpack(expected, bits), codes & (2**bits - 1))


def test_threads_of_the_kernel_and_of_the_caller_agree():
    x = torch.randn(1_000_003)
    expected = torch.from_numpy(x.numpy().astype(ml_dtypes.float6_e2m3fn).view(np.uint8))
    results = []
    with threads(3):
        callers = [
            threading.Thread(target=lambda: results.append(db.encode(x, "e2m3"))) for _ in range(4)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, callers))
    assert [torch.equal(result, expected) for result in results] == [True] * 4


@pytest.mark.slow
def test_a_forked_child_can_cast():
    code = """
        import os, signal, numpy, torch, dtype_bridge as db
        x = torch.from_numpy(numpy.ones(2**21, "float32"))
        torch.set_num_threads(2)
        db.encode(x, "fp4")
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(db.encode(x, "fp4")[-1].item())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(code) == "2"


BYTES = torch.zeros(2, 6, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.cast([1.0], "fp8"), "must be a torch.Tensor, but is a list"),
        (lambda: db.cast(torch.eye(2).to_sparse(), "fp8"), "sparse"),
        (lambda: db.cast(torch.ones(3), "fp4"), "odd"),
        (lambda: db.cast(torch.ones(2), "e2m3"), 'encode\\(x, "float6_e2m3fn"\\)'),
        (lambda: db.cast(torch.ones(2) * 1j, "fp8"), "no real value"),
        (lambda: db.cast(torch.ones(2) * 1j, "fp64"), "no real value"),
        (lambda: db.cast(BYTES.view(torch.float4_e2m1fn_x2)[:, ::2], "fp32"), "unit stride"),
        (lambda: db.encode(torch.ones(2), "bf16"), "8 bits or fewer"),
        (lambda: db.decode(torch.ones(2), "fp8"), "must be bytes"),
        (lambda: db.decode(BYTES.view(torch.float4_e2m1fn_x2), "fp4"), "packed in pairs"),
        (lambda: db.pack(BYTES, 6), "multiple of 4"),
        (lambda: db.pack(BYTES, 9), "1 to 8 bits"),
        (lambda: db.pack(BYTES, 0), "1 to 8 bits"),
        (lambda: db.pack(BYTES, 4.0), "1 to 8 bits"),
        (lambda: db.pack(BYTES[0, 0], 8), "last axis of codes"),
        (lambda: db.cast(torch.ones(()), "fp4"), "odd"),
        (lambda: db.cast(torch.ones(4, 2, 5), "fp4"), "odd"),
        (lambda: db.cast(torch.ones(2), "bool", rounding="stochastic"), "to floats and integers"),
        (
            lambda: db.cast(torch.ones(2), "fp8", rounding="stochastic", generator=3),
            "torch.Generator",
        ),
        (lambda: db.cast(torch.ones(2), "fp8", rounding=None), "not None"),
        (lambda: db.cast(torch.ones(2), "fp8", rounding="even"), "not 'even'"),
        (lambda: db.cast(torch.ones(2), "float32", rounding="even"), "not 'even'"),
        (lambda: db.decode(torch.ones(2).half(), "fp8"), "must be bytes"),
        (lambda: db.unpack(BYTES, 5), "multiple of 5"),
        (lambda: db.unpack(BYTES.view(torch.float4_e2m1fn_x2).mT, 4), "last axis"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


@pytest.mark.parametrize(
    ("dtype", "value", "low", "high"),
    [
        ("fp4", 4.5, 4, 6),
        ("fp4", -0.1, -0.5, 0),
        ("fp8", 1.1, 1, 1.125),
        ("fp8", 2**-11, 0, 2**-9),
        ("e5m2", -300, -320, -256),
        ("e8m0", 5, 4, 8),
        ("int8", -2.75, -3, -2),
        ("int32", 7.1, 7, 8),
        ("bf16", 1 + 2**-10, 1, 1 + 2**-7),
        ("fp16", 2049.5, 2048, 2050),
    ],
)
def test_a_cast_takes_each_neighbour_as_often_as_it_is_near(dtype, value, low, high):
    count = 200_000
    y = db.cast(db.cast(torch.full((count,), float(value)), dtype, **seeded()), torch.float64)
    assert y.unique().tolist() == [low, high]
    chance = (value - low) / (high - low)
    ups = (y == high).double()
    assert ups.mean() == pytest.approx(chance, abs=4 * (chance * (1 - chance) / count) ** 0.5)
    assert abs(torch.corrcoef(torch.stack([ups[1:], ups[:-1]]))[0, 1]) < 4 / count**0.5


def test_exact_and_special_values_are_not_moved():
    x = torch.tensor([0.0, -0.0, 448, -1.125, 1e9, -torch.inf, torch.nan, 2**-9])
    assert torch.equal(raw(db.cast(x, "fp8", **seeded())), raw(db.cast(x, "fp8")))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rounding": "up"}, "not 'up'"), ({"generator": torch.Generator()}, "goes with")],
)
def test_a_wrong_rounding_is_named(options, message):
    for function in (db.cast, db.quantize):
        with pytest.raises(db.ArgumentError, match=message):
            function(torch.ones(2), "fp8", **options)


@pytest.mark.parametrize("sign", [1, -1])
def test_any_one_low_bit_of_a_64_bit_integer_breaks_a_tie(sign):
    # float32 has steps of 2^39 here, so 2^38 is a tie between an even and an odd neighbour.
    nudges = [2**bit for bit in range(13)]
    above_even = torch.tensor([sign * (2**62 + 2**38 + nudge) for nudge in nudges])
    below_even = torch.tensor([sign * (2**62 + 3 * 2**38 - nudge) for nudge in nudges])
    assert (
        db.cast(torch.cat([above_even, below_even]), "fp32").tolist()
        == [sign * (2**62 + 2**39)] * 26
    )
    ties = torch.tensor([2**62 + 2**38, 2**62 + 3 * 2**38, 2**53 + 2**29 + 1]) * sign
    assert db.cast(ties, "fp32").tolist() == [
        sign * 2**62,
        sign * (2**62 + 2**40),
        sign * (2**53 + 2**30),
    ]


@pytest.mark.parametrize(
    ("value", "source", "target", "expected"),
    [
        (2**24 + 2**16 + 1, torch.int32, "bf16", 2**24 + 2**17),
        (2**31 - 1, torch.int32, "int64", 2**31 - 1),
        (2**53 + 1, torch.int64, "uint64", 2**53 + 1),
        (-1, torch.int64, "uint64", 0),
        (0, torch.uint64, "int16", 0),
        (2**63 - 1, torch.int64, "uint64", 2**63 - 1),
        (2**60 + 2**8, torch.int64, "fp64", 2**60 + 2**8),
        (2**52 + 1, torch.int64, "fp32", 2**52),
        (7, torch.int64, "fp16", 7),
        (-300, torch.int16, "fp16", -300),
        (-7.5, torch.float64, "int64", -8),
        (True, torch.bool, "fp8", 1),
        (1 + 2j, torch.complex128, "complex64", 1 + 2j),
        (1 + 2**-40, torch.float64, "complex128", 1 + 2**-40),
        (1 + 2**-24 + 2**-40, torch.float64, "fp32", 1 + 2**-23),
        (1 + 2**-40, torch.float64, "fp32", 1),
        (-1.5, torch.float8_e4m3fn, "complex64", -1.5),
        (-1.5, torch.float8_e4m3fn, "int32", -2),
    ],
)
def test_any_source_is_rounded_once(value, source, target, expected):
    result = db.cast(torch.tensor([value], dtype=source), target)
    assert result.dtype == db.library_type(target, "torch")
    assert (result.float() if result.itemsize == 1 else result).tolist() == [expected]


def test_a_cast_to_the_same_dtype_is_no_copy():
    for x in torch.ones(2), torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2, dtype=torch.int8):
        assert db.cast(x, x.dtype) is x


def test_codes_saturate_unless_told_not_to_and_decode_to_any_dtype():
    x = torch.tensor([1e9, -1.5])
    assert (db.encode(x, "e5m2").tolist(), db.encode(x, "e5m2", saturate=False).tolist()) == (
        [0x7B, 0xBE],
        [0x7C, 0xBE],
    )
    codes = torch.tensor([0x07, 0xFB], dtype=torch.uint8)  # The upper four bits do not count.
    for dtype, expected in (torch.float16, [6, -1.5]), (torch.int16, [6, -2]):
        assert_same_values(db.decode(codes, "fp4", dtype), torch.tensor(expected, dtype=dtype))


def test_fp4_pairs_of_a_batch_are_read_along_any_axis():
    x = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[torch.randint(8, (3, 5, 14))]
    pairs = db.cast(x.permute(2, 0, 1).contiguous().permute(1, 2, 0), "fp4")
    assert pairs.shape == (3, 5, 7)
    for order in itertools.permutations(range(3)):
        assert torch.equal(db.cast(pairs.permute(order), "bf16"), x.permute(order).bfloat16())
    assert torch.equal(db.decode(db.unpack(pairs, 4), "fp4"), x)
    assert torch.equal(db.decode(db.encode(pairs, "e4m3"), "e4m3"), x)
    assert torch.equal(db.pack(db.encode(x, "fp4"), 4), raw(pairs))
    assert db.unpack(pairs[:0].mT, 4).shape == (0, 7, 10)


def test_a_seed_is_one_draw_of_62_bits_from_the_generator_or_from_torch():
    x, generator = torch.ones(2), torch.Generator().manual_seed(7)
    torch.manual_seed(7)
    expected = torch.randint(2**62, (1,))
    torch.manual_seed(7)
    assert torch.equal(seed_for(x, "stochastic", None), expected)
    assert torch.equal(seed_for(x, " Stochastic", generator), expected)
    assert seed_for(x, "NEAREST", None) is None


def test_a_stochastic_cast_ignores_strides_and_leaves_its_input_and_gradient_alone():
    x = torch.randn(9, 14, dtype=torch.float64, requires_grad=True)
    before = x.detach().clone()
    assert torch.equal(
        raw(db.cast(x.T.contiguous().T, "fp8", **seeded())), raw(db.cast(x, "fp8", **seeded()))
    )
    db.cast(x, "bf16", **seeded()).sum().backward()
    assert torch.equal(x, before) and torch.equal(x.grad, torch.ones_like(x))
