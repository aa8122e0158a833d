"""The weight-only Triton product, compiled for each card. tensors/test_triton.py interprets it."""

import re
import subprocess
from pathlib import Path

import pytest
import triton
from cases import BF16, meta

import dtype_bridge as db
from dtype_bridge.graphs import selection
from dtype_bridge.graphs.cards import target_for
from dtype_bridge.tensors.kernels.triton_launch import Launch

NVDISASM = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"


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
    compiled, compile_for = [], Launch.compile_for
    monkeypatch.setattr(Launch, "compile_for", lambda *given: compiled.append(compile_for(*given)))
    problem = db.graph(db.linear, meta(BF16, rows, 4096), meta(scheme, 14336, 4096))._problem
    target = target_for(gpu, problem.operator.backend)
    assert selection.verdict(problem, target, "triton")[0].route == "triton"
    (kernel,) = compiled
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
    assert instruction in listing and not re.search(r"\b(STL|LDL)\b", listing)
    assert kernel.metadata.shared <= target.card.shared_memory
