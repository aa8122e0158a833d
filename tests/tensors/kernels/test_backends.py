"""Which kernels get a job, and how torch sees it when it traces."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from kernel_jobs import (
    assert_dequantizes_as_reference,
    assert_quantizes_as_reference,
    buffers_for,
    job_for,
    varied,
)
from torch.utils._python_dispatch import TorchDispatchMode

from dtype_bridge.tensors.kernels import backends, cpu, gpu, reference
from dtype_bridge.tensors.kernels.job import Buffers

ON_GPU = SimpleNamespace(is_cpu=False, is_cuda=True)
ELSEWHERE = SimpleNamespace(is_cpu=False, is_cuda=False)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(function.name())
        return function(*arguments, **(keywords or {}))


def test_only_a_plain_tensor_with_memory_is_eager():
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(3)
    assert backends.is_eager(x) and backends.is_eager(torch.nn.Parameter(x))
    assert not backends.is_eager(x.to("meta"))
    assert not backends.is_eager(x.as_subclass(Subclass))


@pytest.mark.filterwarnings("ignore")
def test_modes_transforms_and_tracers_count_as_tracing():
    seen = []

    def look(x):
        seen.append((backends.is_tracing(), backends.is_eager(torch.ones(()))))
        return x + 1

    x = torch.ones(3)
    look(x)
    with Recording():
        look(x)
    torch.vmap(look)(x)
    torch.jit.trace(look, x, check_trace=False)
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        look(x)
    assert seen == [(False, True)] + [(True, False)] * 4


def test_each_device_has_its_kernels():
    found = [backends._backend(x) for x in (torch.ones(1), ON_GPU, ELSEWHERE)]
    assert found == [cpu, gpu, reference]
    assert [backends.uses_triton(x) for x in (torch.ones(1), ON_GPU, ELSEWHERE)] == [
        False,
        True,
        False,
    ]


def test_without_triton_a_gpu_uses_torchs_operations(monkeypatch):
    monkeypatch.setattr(backends, "is_available", lambda library: library != "triton")
    backends._cuda_backend.cache_clear()
    try:
        assert backends._backend(ON_GPU) is reference
    finally:
        backends._cuda_backend.cache_clear()


def test_a_forced_backend_lasts_until_its_block_ends_even_by_an_error():
    x = torch.ones(1)
    with backends.using(reference):
        with pytest.raises(KeyError), backends.using(gpu):
            assert backends.uses_triton(x)
            raise KeyError
        assert backends._backend(x) is reference
    assert backends._backend(x) is cpu


@pytest.mark.parametrize("shape", [(0, 5, 8), (3, 0, 8), (3, 5, 0)])
def test_an_empty_job_reaches_no_kernel(shape):
    kernels = mock.Mock()
    with backends.using(kernels):
        backends.run("quantize", Buffers(torch.ones(shape), torch.ones(0)), job_for("e4m3", shape))
    assert kernels.mock_calls == []


@pytest.mark.parametrize("global_scale", [None, torch.ones(1)])
def test_a_job_with_at_most_one_global_scale_is_one_call(global_scale):
    kernels, job = mock.Mock(), job_for("e4m3", (3, 5, 8))
    buffers = Buffers(torch.ones(job.shape), torch.ones(120), global_scale=global_scale)
    with backends.using(kernels):
        backends.dequantize(buffers, job)
    ((given_buffers, given_job),) = [call.args for call in kernels.dequantize.mock_calls]
    assert given_buffers is buffers and given_job is job


@pytest.mark.parametrize("has_others", [True, False])
def test_a_batch_with_several_global_scales_goes_in_parts_each_with_its_seed(has_others):
    kernels, job = mock.Mock(), job_for("int8", (15, 2, 4), (1, 4))
    scale, zero_point, seed = torch.arange(30), torch.arange(30) + 50, torch.tensor([70])
    buffers = Buffers(torch.arange(120), -torch.arange(120), global_scale=torch.tensor([7, 8, 9]))
    if has_others:
        buffers = buffers._replace(scale=scale, zero_point=zero_point, seed=seed)
    with backends.using(kernels):
        backends.run("quantize", buffers, job)
    assert kernels.quantize.call_count == 3
    for entry, call in enumerate(kernels.quantize.mock_calls):
        part, own_job = call.args
        assert own_job == job._replace(batch=5)
        assert (
            part.values.tolist() == (-part.data).tolist() == [*range(40 * entry, 40 * entry + 40)]
        )
        assert part.global_scale.tolist() == [7 + entry]
        if has_others:
            assert (
                part.scale.tolist()
                == (part.zero_point - 50).tolist()
                == [*range(10 * entry, 10 * entry + 10)]
            )
            assert part.seed.tolist() == [70 + entry]
        else:
            assert (part.scale, part.zero_point, part.seed) == (None, None, None)


def test_under_a_mode_a_job_is_one_operator_with_the_same_result():
    job = job_for("fp4", (3, 5, 40), (1, 16), "e4m3", find_global=True)
    mode = Recording()

    def under_mode(function):
        def call(buffers, job):
            with mode:
                function(buffers, job)

        return call

    traced = SimpleNamespace(
        quantize=under_mode(backends.quantize), dequantize=under_mode(backends.dequantize)
    )
    buffers = buffers_for(varied(job.shape), job, seed=5)
    assert_quantizes_as_reference(traced, buffers, job)
    assert_dequantizes_as_reference(traced, buffers, job)
    assert mode.names == ["dtype_bridge::quantize", "dtype_bridge::dequantize"]


def test_meta_tensors_reach_no_kernel():
    kernels, job = mock.Mock(), job_for("e4m3", (3, 5, 8))
    with backends.using(kernels):
        backends.quantize(buffers_for(torch.ones(job.shape, device="meta"), job), job)
    assert kernels.mock_calls == []


def test_codes_are_packed_and_unpacked_in_place():
    codes = torch.tensor([[1, 2, 3, 4, 5, 6]], dtype=torch.uint8)
    data, back = torch.zeros(1, 3, dtype=torch.uint8), torch.zeros_like(codes)
    backends.pack(codes, data, 4)
    backends.unpack(back, data, 4)
    assert (data.tolist(), back.tolist()) == ([[0x21, 0x43, 0x65]], [[1, 2, 3, 4, 5, 6]])


def test_no_codes_need_no_kernel(monkeypatch):
    monkeypatch.setattr(cpu, "repack", mock.Mock())
    backends.pack(torch.zeros(0, 6, dtype=torch.uint8), torch.zeros(0, 3, dtype=torch.uint8), 4)
    cpu.repack.assert_not_called()


def test_vmap_runs_each_entry_whichever_axis_holds_them():
    codes = torch.randint(16, (5, 3, 6), dtype=torch.uint8)
    data = torch.zeros(3, 5, 3, dtype=torch.uint8)

    def pack(codes, data):
        backends.pack(codes, data, 4)
        return data

    torch.vmap(pack, in_dims=(1, 0))(codes, data)
    assert torch.equal(data, (codes[..., ::2] + 16 * codes[..., 1::2]).transpose(0, 1))
