"""Quantizing rows in registers, interpreted, against `quantize` on the CPU."""

import math

import kernel_probes
import pytest
import torch
from helpers import assert_same_values, raw
from kernel_jobs import (
    interpret,
    varied,
)

import dtype_bridge as db
from dtype_bridge.tensors.kernels import (
    gpu,
)
from dtype_bridge.tensors.kernels.triton_rows import row_config


@pytest.mark.parametrize(
    ("scheme", "block", "pieces", "rule"),
    [
        (db.Scheme("fp4", 16, "e4m3", True), 16, 32, "nearest"),
        (db.Scheme("e4m3", 32, "e8m0"), 32, 16, "up"),
        (db.Scheme("e4m3", 1), 1, 512, "nearest"),
        (db.Scheme("e4m3", 1000), 512, 1, "nearest"),
        (db.Scheme("int3", -1), 512, 1, "nearest"),
        (db.Scheme("e5m2"), 512, 1, "given"),
    ],
    ids=str,
)
def test_a_row_is_flat_pieces_of_one_block_each(scheme, block, pieces, rule):
    config = row_config(scheme, 512, 800, None)
    assert (config.width, config.span, config.size, config.pieces) == (block, block, block, pieces)
    assert (config.rule, config.flat, config.find_global, config.swizzled) == (
        rule,
        True,
        False,
        False,
    )


def test_a_block_that_is_no_power_of_two_does_not_fit():
    assert row_config(db.Scheme("e4m3", 24), 64, 800, None) is None


def test_a_described_gpu_converts_by_its_capability_and_a_real_one_by_its_check(monkeypatch):
    monkeypatch.setattr(gpu, "conversion", lambda job, device: f"{job.element} on {device}")
    scheme = db.Scheme("e4m3", 32)
    assert row_config(scheme, 64, 800, None).convert == ""
    assert "e4m3x2" in row_config(scheme, 64, 900, None).convert
    assert row_config(scheme, 64, 900, torch.device("cpu")).convert == "float8_e4m3fn on cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "fixed", "capability"),
    [
        (db.Scheme("e4m3", 32), {}, 800),
        (db.Scheme("int4", 32), {}, 800),
        (db.Scheme("e2m3", 32, "e8m0"), {}, 1000),
        (db.Scheme("fp4", 16, "e4m3", True), {"global_scale": 0.03}, 1000),
        (db.Scheme("fp4", 16, "e4m3", True), {"global_scale": math.nan}, 800),
        (db.Scheme("e5m2"), {"scale": 0.3}, 900),
        (db.Scheme("uint8", zero_point=True), {"scale": 0.3, "zero_point": 7}, 800),
    ],
    ids=str,
)
def test_the_codes_and_scales_are_those_of_quantize(scheme, fixed, capability):
    x = varied((32, 32))
    x[1, 3], x[2, 5], x[3], x[4, 0], x[5] = math.nan, -math.inf, 0, 3e38, x[5].abs()
    x = x.view(1, -1)
    expected = db.quantize(x, scheme, **{key: torch.tensor(value) for key, value in fixed.items()})
    config = row_config(scheme, 1024, capability, None)
    tensor_scale = torch.tensor(fixed.get("scale", fixed.get("global_scale", 1.0)))
    zero_point = torch.tensor(float(fixed.get("zero_point", 0)))
    packs = torch.empty(1024 // config.pack, dtype=torch.int32)
    scales = torch.empty_like(raw(expected.scale)).flatten()
    interpret(kernel_probes.codes_and_scales, x, tensor_scale, zero_point, packs, scales, config)
    data = packs.view(torch.uint8).view(-1, 4)[:, : config.pack_bytes]
    assert torch.equal(data.flatten(), raw(expected.data).flatten())
    assert_same_values(scales, raw(expected.scale).flatten())
