"""The launcher of one prepared call."""

from unittest import mock

import dry_run
import pytest
import torch
import triton_interpreter
from cases import meta

import dtype_bridge as db
from dtype_bridge.graphs.gpus import find_gpu
from dtype_bridge.graphs.routes.cost import cost_of
from dtype_bridge.graphs.routes.triton import kernel, launcher
from dtype_bridge.tensors.kernels.triton_launch import Launch

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
GRID = 3, 5, 7


class OnGpu:
    """Stands for a tensor on one of several GPUs."""

    is_meta = False

    def __init__(self, index):
        self.get_device = lambda: index


@pytest.fixture
def calls(monkeypatch):
    """Lists each launch through Triton, and the arguments of each that skips it."""
    calls = []

    def run(launch):
        calls.append(launch)
        return {GRID: lambda *arguments: calls.append(list(arguments))}

    monkeypatch.setattr(Launch, "run", run)
    return calls


def launcher_for(gpu=None, **options):
    return launcher.Launcher("kernel", GRID, 4, 3, gpu, **options)


def test_the_first_launch_has_the_options_and_takes_fp8_as_bytes(calls):
    launcher_for(enable_fp_fusion=False)([torch.ones(2, dtype=torch.float8_e4m3fn), None, 9])
    ((function, grid, (codes, *others), options),) = calls
    assert (function, grid, others) == ("kernel", GRID, [None, 9])
    assert codes.dtype == torch.uint8 and codes.tolist() == [0x38, 0x38]
    assert options == {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": False}


def test_a_kernel_on_the_cpu_is_launched_again_without_asking_for_a_gpu(calls, monkeypatch):
    monkeypatch.setattr(launcher, "current_cuda_device", mock.Mock(side_effect=AssertionError))
    launch, x = launcher_for(), torch.ones(1)
    launch([x, 1])
    launch([x, 2])
    assert isinstance(calls[0], Launch) and calls[1:] == [[x, 2]]


@pytest.mark.parametrize(
    ("own", "current", "skips_triton"),
    [(0, 0, True), (0, 1, False), (1, 0, False), (2, 2, True), (2, 3, False)],
)
def test_triton_is_skipped_only_while_the_kernels_gpu_is_current(
    own, current, skips_triton, calls, monkeypatch
):
    monkeypatch.setattr(launcher, "current_cuda_device", lambda: current)
    launch = launcher_for()
    for _ in range(2):
        launch([OnGpu(own), 9])
    assert [isinstance(call, Launch) for call in calls] == [True, not skips_triton]


def test_an_interpreted_kernel_goes_through_triton_each_time():
    launch = launcher_for()
    with mock.patch.object(Launch, "run", return_value=None) as run:
        for _ in range(3):
            launch([torch.ones(1)])
    assert run.call_count == 3


def test_on_meta_tensors_it_compiles_for_a_gpu_or_else_counts_the_launch(calls):
    arguments = [meta(BF16, 3), 9]
    with mock.patch.object(Launch, "compile_for") as compile_for:
        assert cost_of(lambda: launcher_for()(arguments)).launches == 1
        compile_for.assert_not_called()
        assert cost_of(lambda: launcher_for(find_gpu("l40s"))(arguments)).launches == 0
        compile_for.assert_called_once_with(890)
    assert not calls


@pytest.mark.slow
def test_later_calls_hand_the_compiled_kernel_the_same_arguments(monkeypatch):
    x, w = torch.randn(1, 512, dtype=BF16), db.quantize(torch.randn(64, 512), "nvfp4")
    launches, relaunches = [], []

    def run(launch):
        launches.append(launch.arguments)
        triton_interpreter.interpret(launch)
        return {launch.grid: lambda *arguments: relaunches.append(arguments)}

    def addresses(arguments):
        return [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments]

    out = torch.empty(1, 64, dtype=BF16)
    with dry_run.on("a100", compiles=False), monkeypatch.context() as patch:
        patch.setattr(Launch, "run", run)
        db.linear(x, w, out=out)
        db.linear(x, w, out=out)
    first, (second,) = addresses(launches[-1]), map(addresses, relaunches)
    workspace = kernel.multiply.arg_names.index("workspace")
    assert (
        first[:workspace] + first[workspace + 1 :] == second[:workspace] + second[workspace + 1 :]
    )
