"""The table of GPUs, their names and descriptions, and the target of a call."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from operator_calls import refusal

from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.gpus import USUAL_GPUS, Ability, find_gpu, target_for

KIB, MIB = 1024, 1024**2
MATMUL_SWITCH, CONV_SWITCH = ("cuda", "matmul"), ("cuda", "conv")


def properties_of(name):
    return json.loads(find_gpu(name).properties)


# The limits are in the units that the vendor gives them in: KiB, MiB and warps.
@pytest.mark.parametrize(
    ("name", "capability", "processors", "shared_kib", "l2_mib", "gb", "warps", "blocks", "bus"),
    [
        ("a100", (8, 0), 108, 163, 40, 85, 64, 32, 5120),
        ("a10", (8, 6), 72, 99, 6, 24, 48, 16, 384),
        ("l40s", (8, 9), 142, 99, 96, 48, 48, 24, 384),
        ("h100", (9, 0), 132, 227, 50, 85, 64, 32, 5120),
        ("h200", (9, 0), 132, 227, 50, 150, 64, 32, 6144),
        ("b200", (10, 0), 148, 227, 126.5, 191, 64, 32, 7680),
        ("gb200", (10, 0), 152, 227, 126.5, 198, 64, 32, 7680),
        ("rtx5090", (12, 0), 170, 99, 96, 33, 48, 24, 512),
    ],
)
def test_a_gpu_is_described_in_cudnns_units(
    name, capability, processors, shared_kib, l2_mib, gb, warps, blocks, bus
):
    gpu, properties, (major, minor) = find_gpu(name), properties_of(name), capability
    assert (gpu.name, gpu.generation) == (name, major)
    assert gpu.key == (100 * major + 10 * minor, processors, shared_kib * KIB)
    expected = {
        "l2CacheSize": l2_mib * MIB,
        "totalGlobalMem": gb * 1e9,
        "maxThreadsPerSM": warps * properties["warpSize"],
        "maxCtasPerSM": blocks,
        "memoryBusWidth": bus,
        "maxGridSize": [2**31 - 1, 2**16 - 1, 2**16 - 1],
        "maxBlockSize": [1024, 1024, 64],
        "maxThreadsPerBlock": 1024,
        "regsPerBlock": 64 * 1024,
        "maxRegistersPerSM": 64 * 1024,
        "maxSharedMemoryPerBlock": 48 * KIB,
        "reservedSharedMemoryPerBlock": KIB,
    }
    assert {key: properties[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("ability", "spans"),
    [
        (Ability.INT8, [(750, 1500)]),
        (Ability.BFLOAT16, [(800, 1500)]),
        (Ability.FP8, [(890, 1500)]),
        (Ability.BLOCK_SCALED, [(1000, 1500)]),
        (Ability.FP8_BLOCKS, [(900, 1000)]),
        (Ability.ASYNC_MMA, [(900, 1100)]),
        (Ability.ATTENTION, [(800, 1100), (1200, 1300)]),
        (Ability.FP8_ATTENTION, [(900, 1100), (1200, 1300)]),
        (Ability.SHAPE_OVERRIDES, [(0, 900), (1000, 1500)]),
    ],
)
def test_an_ability_starts_and_ends_at_a_compute_capability(ability, spans):
    able = [version for version in range(1500) if gpus.Gpu("", version, 1, 1).has(ability)]
    assert able == [version for span in spans for version in range(*span)]


def test_the_usual_gpus_are_one_of_each_kind_of_tensor_core():
    assert [find_gpu(name).capability for name in USUAL_GPUS] == [800, 890, 900, 1000, 1200]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("H200", "h200"),
        ("sm_90a", "h100"),
        ("sm100f", "b200"),
        ("SM120", "rtx5090"),
        ("sm86", "a10"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA GeForce RTX 5090", "rtx5090"),
    ],
)
def test_a_gpu_goes_by_its_usual_names_and_its_architecture(given, name):
    assert find_gpu(given) == find_gpu(name) and find_gpu(given).name == name


def test_a_description_may_be_text_bytes_a_list_of_bytes_or_a_dict():
    text = find_gpu("l40s").properties
    for given in text, text.encode(), list(text.encode()), json.loads(text):
        assert find_gpu(given)[:4] == ("l40s", 890, 142, 99 * KIB)


def test_a_description_needs_no_name_or_bus_width_and_may_be_tiny_or_huge():
    properties = properties_of("a10") | {"multiProcessorCount": 1, "totalGlobalMem": 2**48 - 1}
    del properties["deviceName"], properties["memoryBusWidth"]
    gpu = find_gpu(properties)
    assert (gpu.name, gpu.processors) == ("a GPU", 1)
    assert json.loads(gpu.properties)["memoryBusWidth"] == properties_of("h100")["memoryBusWidth"]


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ("h1000", "Unknown GPU 'h1000'. Did you mean 'h100'"),
        ("{oops", "not JSON"),
        ([None], "not JSON"),
        (b"[" * 100000, "not JSON"),
        (3, "A GPU is one of ('a100',"),
        ({}, "needs a deviceVer from 1, not None."),
        (properties_of("h100") | {"multiProcessorCount": 0}, "multiProcessorCount from 1, not 0."),
        (properties_of("h100") | {"cudaDeviceId": -1}, "cudaDeviceId from 0, not -1."),
        (properties_of("h100") | {"maxGridSize": [1, 2**48]}, "maxGridSize from 1"),
        (properties_of("h100") | {"deviceVer": [900]}, "deviceVer from 1, not [900]."),
        (properties_of("h100") | {"l2CacheSize": 2**49}, "l2CacheSize from 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_name_or_description_is_refused(gpu, message):
    with refusal(message):
        find_gpu(gpu)


def test_each_kind_of_operator_has_its_own_switches():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=True):
        assert gpus.current_settings(MATMUL_SWITCH) == (False, False)
        assert gpus.current_settings(CONV_SWITCH) == (True, True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=False, allow_tf32=False):
        assert gpus.current_settings(CONV_SWITCH) == (False, False)
        with mock.patch.object(gpus.compat, "are_algorithms_deterministic", return_value=True):
            assert gpus.current_settings(CONV_SWITCH) == (False, True)


def test_a_described_gpu_has_no_device_and_the_cpu_no_gpu():
    target, cpu = target_for("b200", MATMUL_SWITCH), torch.device("cpu")
    assert (target.nvidia_gpu, target.device, target.is_real_gpu) == (find_gpu("b200"), None, False)
    for device in cpu, torch.device("meta"):
        assert gpus.target_for_device(device, MATMUL_SWITCH) == (None, device, (False, False))
    assert not gpus.target_for_device(cpu, MATMUL_SWITCH).is_real_gpu
    with (
        mock.patch.object(torch.cuda, "is_available", return_value=False),
        refusal("There is no CUDA device here."),
    ):
        target_for(None, MATMUL_SWITCH)


def test_the_current_device_is_asked_once_for_its_properties_unless_it_is_amds(monkeypatch):
    ask_cuda = mock.Mock()
    ask_cuda.return_value = SimpleNamespace(
        name="L4", major=8, minor=9, multi_processor_count=58, shared_memory_per_block_optin=5
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", ask_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 77)
    for _ in range(2):
        target = target_for(None, MATMUL_SWITCH)
    gpus.gpu_at.cache_clear()
    ask_cuda.assert_called_once_with(77)
    assert target[:2] == (("L4", 890, 58, 5, None), torch.device("cuda", 77)) and target.is_real_gpu
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert (
        not gpus.is_gpu_present()
        and gpus.target_for_device(target.device, MATMUL_SWITCH).gpu is None
    )
