"""The weight-only Triton product, interpreted, compiled for each GPU, and on a GPU."""

import contextlib
import itertools
import re
import subprocess
from pathlib import Path

import dry_run
import pytest
import torch
import triton
from cases import BF16, exact, meta
from helpers import SCHEMES

import dtype_bridge as db
from dtype_bridge.graphs.gpus import target_for
from dtype_bridge.graphs.runtime import selection
from dtype_bridge.tensors.kernels.triton_launch import Launch

NVDISASM = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
TAKEN = [s for s in SCHEMES if db.info(s.element).bits != 3 and s.block not in ((24,), (3, 5))]
INPUTS = BF16, torch.float16, BF16, torch.float32, BF16
pytestmark = pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")


def on_device(device):
    return dry_run.on("a100", compiles=False) if device == "cpu" else contextlib.nullcontext()


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize(
    ("scheme", "rows"), list(zip(TAKEN, itertools.cycle([1, 70, 3]), strict=False)), ids=str
)
def test_it_equals_float64_with_both_kinds_of_tile_and_with_experts(
    triton_device, scheme, rows, dtype
):
    x, bias = torch.randn(rows, 300, dtype=dtype), torch.randn(70, dtype=dtype)
    values = torch.randn(3, 70, 300) * torch.rand(3, 70, 1)
    w = db.quantize(values, scheme, swizzle=scheme.name == "mxfp4", batch_dims=1)
    offsets = torch.tensor([rows // 3, rows // 3, rows])
    first, last = exact(x).split([rows // 3, rows - rows // 3])
    expected = (
        exact(x) @ exact(w)[1].mT + bias,
        torch.cat([first @ exact(w)[0].mT, last @ exact(w)[2].mT]),
    )
    x, w, bias, offsets = (operand.to(triton_device) for operand in (x, w, bias, offsets))
    options = {"route": "triton", "out_dtype": torch.float32}
    with on_device(triton_device):
        results = db.linear(x, w[1], bias, **options), db.grouped_linear(x, w, offsets, **options)
    slack = 0.03 if dtype == torch.float16 else 0.24  # A scaled code is rounded to the dtype.
    torch.testing.assert_close([y.cpu().double() for y in results], expected, atol=slack, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("element", ["fp4", "int4", "e4m3", "e5m2", "e2m3", "int8"])
def test_every_code_has_its_value(triton_device, element, dtype):
    bits = db.info(element).bits
    codes = torch.zeros(2**bits, 64, dtype=torch.uint8)
    codes[:, 36], codes[:, 37] = torch.arange(2**bits), torch.arange(2**bits)
    w = db.QuantizedTensor(db.pack(codes, bits), 1.0, element).to(triton_device)
    with on_device(triton_device):
        x = torch.ones(1, 64, dtype=dtype, device=triton_device)
        y = db.linear(x, w, out_dtype=torch.float32, route="triton")
    expected = 2 * db.decode(codes[:, 37], element)
    torch.testing.assert_close(y[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


def compiled_for(gpu, graph, monkeypatch):
    compiled, compile_for = [], Launch.compile_for
    monkeypatch.setattr(Launch, "compile_for", lambda *given: compiled.append(compile_for(*given)))
    target = target_for(gpu, graph._problem.operator.tf32_switch)
    assert selection.forecast(graph._problem, target, "triton")[0].route == "triton"
    (kernel,) = compiled
    assert kernel.metadata.shared <= target.gpu.shared_memory
    return kernel


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("scheme", "dtype"), list(zip(TAKEN, itertools.cycle(INPUTS), strict=False)), ids=str
)
def test_every_scheme_compiles_for_experts(scheme, dtype, monkeypatch):
    w = meta(scheme, 6, 200, 300, batch_dims=1)
    graph = db.graph(db.grouped_linear, meta(dtype, 20, 300), w, meta(torch.int32, 6))
    assert compiled_for("l40s", graph, monkeypatch).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu", "scheme", "rows", "instruction"),
    [
        ("a100", "nvfp4", 1, "HMMA"),
        ("a100", "fp8_row", 512, "HMMA"),
        ("a100", "mxfp6", 1, "HMMA"),
        ("l40s", "mxfp4", 512, "HMMA"),
        ("h100", "nvfp4", 512, "HGMMA"),
        ("h100", "int4_group", 1, "HMMA"),
        ("b200", "fp8_block", 512, "UTCHMMA"),
        ("rtx5090", "nvfp4", 64, "HMMA"),
    ],
)
def test_it_uses_tensor_cores_and_spills_nothing(
    gpu, scheme, rows, instruction, monkeypatch, tmp_path
):
    graph = db.graph(db.linear, meta(BF16, rows, 4096), meta(scheme, 14336, 4096))
    kernel = compiled_for(gpu, graph, monkeypatch)
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
    assert instruction in listing and not re.search(r"\b(STL|LDL)\b", listing)
