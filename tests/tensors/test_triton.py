import os
import re
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton_checks
from helpers import ROOT, python, using
from hypothesis import settings

import dtype_bridge as db
from dtype_bridge.tensors.kernels import gpu
from dtype_bridge.tensors.kernels.triton_codec import conversion_for
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    "call",
    [
        "check_casts('cpu')",
        f"check_quantizing('cpu', {settings().max_examples})",
        "check_whole_blocks('cpu')",
        "check_conversions()",
        "check_products('cpu'); triton_checks.check_pairs_in_bfloat16()",
    ],
)
def test_the_interpreted_kernels_equal_the_native_ones(call):
    code = f"import triton_checks; triton_checks.{call}; print('equal')"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    assert python(code, env=environment, cwd=ROOT / "tests/support") == "equal"


@pytest.mark.gpu
def test_the_kernels_on_a_card_equal_the_native_ones():
    triton_checks.check_casts("cuda")
    triton_checks.check_quantizing("cuda", 60)
    triton_checks.check_whole_blocks("cuda")
    triton_checks.check_products("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", PRESETS)
def test_nothing_waits_for_the_card(scheme):
    x = torch.randn(256, 256, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        back = db.quantize(x, scheme).dequantize()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(back.cpu(), db.quantize(x.cpu(), scheme).dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m3", "e3m2", "fp4"])
def test_the_cards_own_conversions_pass_their_check(element):
    with warnings.catch_warnings(action="error"):
        gpu._conversions.clear()
        db.cast(torch.ones(64, device="cuda"), element)


@pytest.mark.parametrize("capability", [800, 900, 1000, 1200])
def test_the_kernels_compile_and_keep_every_bit(capability):
    compiled = []

    def compile_instead(name, buffers, job):
        convert = conversion_for(job.element, job.bits, capability) * (name == "quantize")
        for launch in gpu.launches(name, buffers, job, convert):  # None are left to torch.
            compiled.append(launch.compile_for(capability))
        assert ("cvt.rn.satfinite" in compiled[-1].asm["ptx"]) == bool(convert)

    x = torch.ones(256, 512, dtype=torch.bfloat16)
    calls = [(x, "nvfp4", {"swizzle": True})]
    if capability == 900:
        calls += [(x, scheme, {}) for scheme in ("fp8_block", "int4_group", "mxfp6")]
        calls += [(x.view(4, -1), "fp8_row", {}), (x.double(), "uint8", {})]
        calls += [(x[:, :40].half(), "mxfp4", {"scale_rule": "search"})]
    names = "quantize", "dequantize"
    with using(SimpleNamespace(**{name: partial(compile_instead, name) for name in names})):
        for values, scheme, options in calls:
            db.quantize(values, scheme, **options).dequantize()
        db.cast(db.cast(x.float(), "fp8"), "fp32")
    assert len(compiled) > 2 * len(calls) + 2
    for kernel in compiled:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert not re.findall(r"\S+\.ftz\S*|div\.(?:full|approx)\S*", kernel.asm["ptx"])
