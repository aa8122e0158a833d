"""Which kernels a job launches, what they are specialised on, and what happens if they fail."""

import re
import subprocess
from unittest import mock

import dry_run
import pytest
import torch
from helpers import NVDISASM

import dtype_bridge as db
from dtype_bridge.tensors.kernels import gpu
from dtype_bridge.tensors.kernels.triton_launch import Launch
from dtype_bridge.tensors.schemes import PRESETS


def test_an_instruction_that_rounds_differently_is_not_used():
    def through_float16(launch):
        values, *rest = launch.arguments
        if rest[-1].convert:
            launch = launch._replace(arguments=(values.half().float(), *rest))
        dry_run.triton_interpreter.interpret(launch)

    with dry_run.triton_on("cpu", 900), mock.patch.object(Launch, "run", through_float16):
        gpu._conversions.clear()
        with pytest.warns(UserWarning, match="done in software"):
            assert db.cast(torch.tensor([1.0625 + 2**-20]), "fp8").item() == 1.125
        gpu._conversions.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", PRESETS)
def test_nothing_waits_for_the_gpu(scheme):
    x = torch.randn(256, 256, device="cuda")
    db.quantize(x, scheme)  # The first use of a conversion instruction checks it, which waits.
    torch.cuda.set_sync_debug_mode("error")
    try:
        back = db.quantize(x, scheme).dequantize()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(back.cpu(), db.quantize(x.cpu(), scheme).dequantize())


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("gpu_name", ["a100", "h100"])
@pytest.mark.parametrize(
    ("scheme", "columns"), [("fp8_row", 147), ("int8_row", 27), ("fp8_row", 4099)]
)
def test_rows_that_do_not_fill_a_tile_spill_no_registers(gpu_name, scheme, columns, tmp_path):
    with dry_run.on(gpu_name) as launches:
        db.quantize(torch.ones(64, columns, dtype=torch.bfloat16), scheme)
    assert launches.triton
    for kernel in launches.triton:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
        assert not re.search(r"\bSTL\b", listing)
