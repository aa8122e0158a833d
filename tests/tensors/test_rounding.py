"""Stochastic rounding, and going from one scheme to another."""

import pytest
import torch
from helpers import SCHEMES, assert_same_quantized, python, raw, threads

import dtype_bridge as db
from dtype_bridge.tensors.schemes import PRESETS


def seeded(seed=0):
    return {"rounding": "stochastic", "generator": torch.Generator().manual_seed(seed)}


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


@pytest.mark.parametrize("scheme", PRESETS)
def test_quantizing_has_no_bias_even_at_a_blocks_largest_value(scheme):
    row, count = torch.randn(128), 4096
    decoded = db.quantize(row.repeat(count, 1), scheme, **seeded()).dequantize().double()
    step = decoded.amax(0) - decoded.amin(0)
    # A value is off by at most half a step, root mean square.
    assert ((decoded.mean(0) - row).abs() <= 5 * step / 2 / count**0.5 + 2e-4).all()
    assert (step > 0).double().mean() > 0.9


def test_a_generator_repeats_the_result_whatever_the_threads_and_strides():
    x = torch.randn(512, 512)
    with threads(1):
        first = db.quantize(x, "fp8", **seeded())
    with threads(3):
        assert_same_quantized(db.quantize(x.mT.contiguous().mT, "fp8", **seeded()), first)
    options = seeded()
    db.quantize(x, "fp8", **options)
    assert not torch.equal(raw(db.quantize(x, "fp8", **options).data), raw(first.data))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *[(scheme, scheme) for scheme in SCHEMES],
        ("mxfp4", "nvfp4"), ("mxfp4", "mxfp6"), ("mxfp4", "mxfp8"), ("mxfp6", "mxfp8"),
        ("mxfp4", "fp8_row"), ("mxfp4", "fp8_block"), ("fp8", "fp8_row"), ("fp8", "fp8_block"),
        ("fp8_block", "fp8_group"), ("fp8_row", "fp8_group"), ("int8", "int8_row"),
        ("int8", "uint8"), ("int4_group", db.Scheme("int8", 64)),
        (db.Scheme("fp4", (16, 16), "e4m3", True), "nvfp4"),
        (db.Scheme("e4m3", (128, 128), "e8m0"), "mxfp8"),
    ],
    ids=str,
)  # fmt: skip
def test_a_scheme_that_can_hold_the_values_gets_them_exactly(source, target):
    q = db.quantize(torch.randn(130, 256) * 2 ** torch.randn(130, 1) * 0.013, source)
    converted = db.quantize(q, target)
    assert converted.scheme == PRESETS.get(target, target)
    assert torch.equal(converted.dequantize(), q.dequantize())


def test_any_other_scheme_gets_them_rounded_once():
    q = db.quantize(torch.randn(3, 8, 256, dtype=torch.bfloat16), "fp8", batch_dims=1)
    converted = db.quantize(q, "nvfp4", swizzle=True)
    expected = db.quantize(q.dequantize(torch.float32), "nvfp4", batch_dims=1)
    assert converted.dtype == torch.bfloat16 and converted.swizzled
    assert torch.equal(converted.dequantize(torch.float32), expected.dequantize())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rounding": "up"}, "not 'up'"), ({"generator": torch.Generator()}, "goes with")],
)
def test_bad_input_names_its_cause(options, message):
    for function in (db.cast, db.quantize):
        with pytest.raises(db.ArgumentError, match=message):
            function(torch.ones(2), "fp8", **options)


@pytest.mark.slow
def test_inputs_stay_resizable_and_flushing_subnormals_changes_nothing():
    code = """
        import torch, dtype_bridge as db
        x = torch.linspace(0, 1, 1 << 18).view(-1, 64)
        cases = [(x * 0, "mxfp8"), (x * 1e-37, "fp8"), (x * 1e-37, "fp8_row"), (x * 1e-37, "nvfp4")]
        results = lambda: [db.quantize(*case).dequantize().view(torch.int32) for case in cases]
        expected = results()
        torch.set_flush_denormal(True)
        print(all(map(torch.equal, results(), expected)), torch.tensor(1e-37) * 1e-3 == 0)
        db.cast(x, "fp4"), db.quantize(x, "fp8")
        x.untyped_storage().resize_(0)
    """
    assert python(code) == "True tensor(True)"
