import json

import pytest
import torch
from commands import run

import dtype_bridge as db


@pytest.mark.slow
@pytest.mark.driver
def test_check_exits_by_the_support_that_it_finds():
    nvfp4 = "check", "matmul", "256x256x256", "--scheme", "nvfp4"
    by_gpu = json.loads(run(*nvfp4, "--gpu", "B200", "--strict", "--json"))
    assert by_gpu["B200"]["status"] == "native"
    assert "emulated" in run(*nvfp4, "--gpu", "h100")
    assert "emulated" in run(*nvfp4, "--gpu", "h100", "--strict", status=1)
    conv = "check", "conv", "8x32x14x14", "32,32,3,3", "--padding", "same", "--bias", "--json"
    by_gpu = json.loads(run(*conv, "--scheme", "fp8", "--weights", "fp8_row"))
    assert [support["status"] for support in by_gpu.values()] == ["emulated"] + ["native"] * 4


@pytest.mark.driver
def test_fewer_queries_attend_to_the_whole_sequence():
    common = "check", "attention", "1x2x256x64", "--gpu", "h100", "--rows", "1"
    assert run(*common) == run(*common, "--keys", "256") != run(*common, "--keys", "1")


@pytest.fixture
def checked(monkeypatch):
    """The graphs that are checked, with their GPUs. No kernel is compiled."""
    calls = []

    def check(graph, gpu):
        calls.append((repr(graph), gpu))
        status = {"a100": "unsupported", "l40s": "emulated", "rtx5090": "unknown"}.get(
            gpu, "native"
        )
        return db.Support(status, None, "why", "triton", launches=2, staged_bytes=1000)

    monkeypatch.setattr(db.Graph, "check", check)
    return calls


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


X, W, IMAGE, KERNEL = meta(3, 32), meta(8, 32), meta(1, 4, 9, 9), meta(4, 4, 3, 3)
OFFSETS, QUERIES = meta(2).int(), meta(1, 4, 6, 8)


@pytest.mark.parametrize(
    ("command", "operator", "operands"),
    [
        ("matmul 3x8x32", db.matmul, [X, W.mT]),
        ("linear 3x8x32", db.linear, [X, W]),
        ("linear 3x8x32 --bias --activation relu", db.linear, [X, W, meta(8), "relu"]),
        ("gated-linear 3x8x32", db.gated_linear, [X, W, W]),
        ("gated_linear 3x8x32", db.gated_linear, [X, W, W]),
        ("gated 3x8x32", db.gated_linear, [X, W, W]),
        ("grouped-linear 2x3x8x32", db.grouped_linear, [X, meta(2, 8, 32), OFFSETS]),
        ("grouped_linear 2x3x8x32", db.grouped_linear, [X, meta(2, 8, 32), OFFSETS]),
        ("grouped 2x3x8x32", db.grouped_linear, [X, meta(2, 8, 32), OFFSETS]),
        ("attention 1x4x6x8", db.attention, [QUERIES] * 3),
        ("attention 1x4x6x8 --kv-heads 1", db.attention, [QUERIES, *[meta(1, 1, 6, 8)] * 2]),
        ("attention 1x4x6x8 -m 2", db.attention, [meta(1, 4, 2, 8), QUERIES, QUERIES]),
        ("conv 1x4x9x9 4x4x3x3", db.conv, [IMAGE, KERNEL]),
        ("conv 1x4x9x9 4x4x3x3 --transposed", db.conv_transpose, [IMAGE, KERNEL]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_command_checks_its_operator(checked, command, operator, operands):
    graph = repr(db.graph(operator, *operands))
    printed = run("check", *command.split(), "--gpu", "l40s")
    assert checked == [(graph, "l40s")]
    assert printed == f"{graph}\nl40s  emulated  triton  2 launches  1,000 bytes staged  why\n"


@pytest.mark.parametrize(
    ("gpus", "status", "strict_status"),
    [("h100", 0, 0), ("h100,l40s", 0, 1), ("rtx5090", 0, 1), ("h100,a100", 1, 1), ("ALL", 1, 1)],
)
def test_the_worst_gpu_decides_the_exit(checked, gpus, status, strict_status):
    run("check", "linear", "3x8x32", "--gpu", gpus, status=status)
    run("check", "linear", "3x8x32", "--gpu", gpus, "--strict", status=strict_status)


def test_json_is_by_rows_only_for_a_list_of_them(checked):
    assert len(json.loads(run("check", "linear", "3x8x32", "--json", status=1))) == 5
    by_rows = json.loads(run("check", "linear", "3,5x8x32", "--json", "--gpu", "h100"))
    assert (list(by_rows), by_rows["5"]["h100"]["launches"]) == (["3", "5"], 2)


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("attention 1x4x6x8 --kv-heads 0", "--kv-heads"),
        ("attention 1x4x6x8 --keys -1", "--keys"),
        ("conv 1x4x9x9 4x4x3x3 --groups 0", "--groups"),
    ],
)
def test_a_count_out_of_range_names_its_option(command, option):
    assert option in run("check", *command.split(), status=2)
