"""The counter by which the last program of a split sum knows itself."""

import dry_run
import pytest
import torch
import triton_probes
from cases import meta
from triton_route import interpret, launch_of

import dtype_bridge as db
from dtype_bridge import testing
from dtype_bridge.graphs.routes.triton import arrivals

BF16 = torch.bfloat16
MARK = arrivals._MARK.value
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")]


def arrive(counter, programs):
    is_last = torch.full((programs,), -1, dtype=torch.int32)
    interpret(triton_probes.arrive, (programs,), counter.view(torch.float32), is_last, programs)
    return is_last.tolist()


def test_only_the_last_program_is_told_so_whatever_the_counter_held():
    for content in 0, 1, 4, 255, 256, -1, 2**63 - 1, MARK - 1, MARK + 256, MARK + 2**40:
        counter = torch.tensor([content])
        assert arrive(counter, 5) == [0, 0, 0, 0, 1], hex(content)
        assert counter.item() == 0


@pytest.mark.parametrize("programs", [1, 2, 256])
def test_a_counter_serves_up_to_256_programs(programs):
    assert arrive(torch.tensor([7]), programs) == [0] * (programs - 1) + [1]


@pytest.mark.compiles
def test_it_compiles_to_a_barrier_and_atomics():
    counter, is_last = meta(torch.float32, 2), meta(torch.int32, 5)
    ptx = launch_of(triton_probes.arrive, (5,), counter, is_last, 5).compile_for(800).asm["ptx"]
    assert "bar.sync" in ptx and ".cas." in ptx


@pytest.mark.parametrize("filler", [1, 255])
def test_the_counters_of_splits_may_hold_anything(filler, monkeypatch):
    def filled(*arguments, empty=torch.empty, **options):
        tensor = empty(*arguments, **options)
        return tensor.view(torch.uint8).fill_(filler).view(tensor.dtype) if tensor.dim() else tensor

    a, b = testing.operands("nvfp4", 2, 70, 1024)
    x = a.dequantize(BF16)
    with dry_run.on("a100", compiles=False):
        db.matmul(x, b, out_dtype=torch.float32)
        monkeypatch.setattr(torch, "empty", filled)
        y = db.matmul(x, b, out_dtype=torch.float32)
    testing.assert_product(y, x, b)
