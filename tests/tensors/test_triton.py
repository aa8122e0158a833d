import os
import re

import pytest
import torch
import triton
import triton_checks
from helpers import ROOT, python, using
from hypothesis import settings
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

import dtype_bridge as db
from dtype_bridge.tensors.kernels import gpu, reference
from dtype_bridge.tensors.schemes import PRESETS


@pytest.mark.parametrize(
    "call", ["check_casts('cpu')", f"check_quantizing('cpu', {2 * settings().max_examples})"]
)
def test_the_interpreted_kernels_equal_the_native_ones(call):
    code = f"import triton_checks; triton_checks.{call}; print('equal')"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    assert python(code, env=environment, cwd=ROOT / "tests/support") == "equal"


@pytest.mark.gpu
def test_the_kernels_on_a_card_equal_the_native_ones():
    triton_checks.check_casts("cuda")
    triton_checks.check_quantizing("cuda", 60)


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


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_the_kernels_compile_and_keep_every_bit(capability, monkeypatch):
    compiled = []

    def compile_instead(kernel, programs, values, *arguments, warps=8):
        values = values.view(torch.int16) if values.dtype == torch.bfloat16 else values
        given = dict(zip(kernel.arg_names, (values, *arguments), strict=True))
        fixed = {p.name for p in kernel.params if p.is_constexpr or given[p.name] is None}
        types = {k: "constexpr" if k in fixed else mangle_type(v) for k, v in given.items()}
        source = triton.compiler.ASTSource(kernel, types, {name: given[name] for name in fixed})
        options = gpu.OPTIONS | {"num_warps": warps}
        compiled.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))

    monkeypatch.setattr(gpu, "_launch", compile_instead)
    monkeypatch.setattr(reference, "quantize", None)  # No preset is left to torch's operations.
    x = torch.ones(256, 512, dtype=torch.bfloat16)
    calls = [(x, "nvfp4", {"swizzle": True}), (x.double(), "uint8", {})]
    if capability == 90:
        calls += [(x, scheme, {}) for scheme in ("fp8_row", "fp8_block", "int4_group", "mxfp6")]
        calls += [(x.half(), "mxfp4", {"scale_rule": "search"})]
    with using(gpu):
        for values, scheme, options in calls:
            db.quantize(values, scheme, **options).dequantize()
        db.cast(db.cast(x.float(), "fp8"), "fp32")
    assert len(compiled) == 2 * len(calls) + 4
    for kernel in compiled:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert not re.findall(r"\bfma\.\S+|\S+\.ftz\S*|div\.(?:full|approx)\S*", kernel.asm["ptx"])
