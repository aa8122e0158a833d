"""Whatever judges a result, in the package or in these tests, rejects zeros and a gain of 10%."""

import pytest
import torch
from cases import assert_float32_product, attentions, every_problem, exact
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dtype_bridge as db
from dtype_bridge.checkpoints import verification

GAINS = 0.0, 1.1
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def times(y, gain):
    if not isinstance(y, db.QuantizedTensor):
        return db.cast(y.double() * gain, y.dtype)
    return db.quantize(y.dequantize(torch.float32) * gain, y.scheme, y.axis)


@pytest.mark.slow
@pytest.mark.parametrize("problems", [*every_problem()[::5], *map(attentions, ["nvfp4", "mxfp8"])])
@settings(max_examples=6)
@given(st.data())
def test_the_tests_own_checker_at_its_loosest(problems, data):
    case = data.draw(problems)
    result = case.run("cpu")
    y, *amax = result if isinstance(result, tuple) else [result]
    # A gain cannot be told from rounding in a few values, or in values that saturate.
    unsaturated = "out_scale" not in case.options and db.info(y).bits > 4
    for gain in GAINS if unsaturated and exact(y).count_nonzero() >= 1024 else GAINS[:1]:
        assume(exact(y).count_nonzero() >= 8)
        wrong = (times(y, gain), *amax) if amax else times(y, gain)
        with pytest.raises(AssertionError):
            case.assert_right(wrong, widened=True, coarse=case.fp8_step)


@pytest.mark.parametrize("gain", GAINS)
def test_the_checker_of_the_cpu_route(gain):
    x, w = torch.randn(3, 64), db.quantize(torch.randn(8, 64), "nvfp4")
    with pytest.raises(AssertionError):
        assert_float32_product(db.linear(x, w) * gain, x, w)


@pytest.mark.parametrize("gain", GAINS)
def test_the_verifier_of_checkpoints(gain):
    weight = torch.randn(64, 64)
    findings = db.checkpoints.Verification(
        "right", weights_sqnr=verification._sqnr(weight, weight * gain)
    )
    assert verification._judged(findings).status == "wrong"
