"""The kernel that quantizes both directions in one pass, against two plain `quantize` calls."""

import re
import subprocess
from unittest import mock

import dry_run
import pytest
import scipy.linalg
import torch
from helpers import (
    NVDISASM,
    assert_same_quantized,
)
from quantized_samples import (
    shares_memory,
    varied,
)

import dtype_bridge as db
from dtype_bridge.tensors import two_way
from dtype_bridge.tensors.kernels import gpu
from dtype_bridge.tensors.kernels.job import TwoWayJob
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.scaling import ScaleOptions
from dtype_bridge.tensors.schemes import as_scheme
from dtype_bridge.tensors.shards import Cuts, quantize_part
from dtype_bridge.tensors.storage import as_bytes
from dtype_bridge.tensors.views.restating import tensor_core_scheme

SQUARE_NVFP4 = db.Scheme("fp4", (16, 16), "e4m3", global_scale=True)
# The scheme, the transform's size, and whether rounding is stochastic.
CASTS = [
    ("e5m2", 1, False),
    ("int8_row", 1, True),
    (db.Scheme("e4m3", -1, "e8m0"), 1, False),
    (db.Scheme("e4m3", 128, "e8m0"), 1, False),
    (db.Scheme("e4m3", (128, 128), "e8m0"), 1, False),
    ("mxfp8", 1, False),
    ("mxfp4", 4, True),
    ("nvfp4", 16, True),
    (SQUARE_NVFP4, 1, False),
]


def job_for(scheme, hadamard, is_blackwell):
    stored = tensor_core_scheme(as_scheme(scheme), is_blackwell)
    return TwoWayJob(as_scheme(scheme), stored, is_blackwell and can_swizzle(stored), hadamard)


def hard_matrix(device):
    """Ragged and transposed, with a block of zeros. Its values' sums in 16s are exact."""
    x = torch.randint(-200, 200, (133, 147)) * 2.0 ** torch.randint(-3, 3, (133, 1))
    x[:32, :32] = 0
    return x.to(device, torch.bfloat16).mT


def assert_same_bytes(results, expected):
    for q, wanted in zip(results, expected, strict=True):
        assert (q.scheme, q.shape, q.swizzled) == (wanted.scheme, wanted.shape, wanted.swizzled)
        values = [each.dequantize(torch.float32) for each in (q, wanted)]
        torch.testing.assert_close(*values, rtol=0, atol=0, equal_nan=True)
        scales = [as_bytes(each.scale) for each in (q, wanted)]
        torch.testing.assert_close(*scales, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "hadamard", "stochastic", "is_blackwell"),
    [*[(*cast, False) for cast in CASTS[:5] + CASTS[7:8]], *[(*cast, True) for cast in CASTS[4:]]],
    ids=str,
)
def test_one_pass_equals_two(triton_device, scheme, hadamard, stochastic, is_blackwell):
    x, job = hard_matrix(triton_device), job_for(scheme, hadamard, is_blackwell)
    seeds = torch.tensor([2**40 + 1, 77], device=triton_device) if stochastic else None
    with dry_run.triton_on(triton_device, 1000 if is_blackwell else 900):
        results = two_way.in_one_pass(x, job, seeds, wants_columns=True)
    assert_same_bytes(results, two_way.in_two_passes(x, job, seeds, wants_columns=True))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp8", SQUARE_NVFP4], ids=str)
def test_nan_and_infinity_spoil_only_their_blocks(triton_device, scheme):
    x, job = torch.randn(40, 70, device=triton_device), job_for(scheme, 1, True)
    x[3, 40], x[35, 2] = torch.nan, torch.inf
    with dry_run.triton_on(triton_device):
        results = two_way.in_one_pass(x, job, None, wants_columns=True)
        (by_rows, nothing) = two_way.in_one_pass(x, job, None, wants_columns=False)
    expected = two_way.in_two_passes(x, job, None, wants_columns=True)
    assert nothing is None
    assert_same_bytes([*results, by_rows], [*expected, expected.by_rows])


def test_the_columns_go_through_transformer_engines_transform():
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    matrix = signs[:, None] * torch.from_numpy(scipy.linalg.hadamard(16)).float() / 4
    x = hard_matrix("cpu")[:144].float()
    expected = db.quantize((x.T.reshape(-1, 16) @ matrix).view(133, 144), "nvfp4")
    _, by_columns = two_way.in_two_passes(x, job_for("nvfp4", 16, False), None, True)
    assert torch.equal(by_columns.dequantize(), expected.dequantize())


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("gpu_name", "scheme", "hadamard", "stochastic"),
    [*[("h100", *CASTS[n]) for n in (0, 2, 3, 4)], *[("b200", *CASTS[n]) for n in (4, 5, 7, 8)]],
    ids=str,
)
def test_the_recipes_kernels_spill_no_registers(gpu_name, scheme, hadamard, stochastic, tmp_path):
    x, job = (
        torch.ones(128, 128, dtype=torch.bfloat16),
        job_for(scheme, hadamard, gpu_name == "b200"),
    )
    with dry_run.on(gpu_name) as launches:
        two_way.in_one_pass(
            x, job, torch.tensor([1, 2]) if stochastic else None, wants_columns=True
        )
    assert launches.triton
    for kernel in launches.triton:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        listing = subprocess.check_output([NVDISASM, "-c", tmp_path / "kernel.cubin"], text=True)
        assert not re.search(r"\bSTL\b", listing)


@pytest.mark.parametrize("is_blackwell", [False, True], ids=["hopper", "blackwell"])
@pytest.mark.parametrize(("scheme", "hadamard", "stochastic"), CASTS, ids=str)
def test_the_results_are_the_same_if_triton_fails(
    monkeypatch, scheme, hadamard, stochastic, is_blackwell
):
    monkeypatch.setattr(gpu, "try_launching", lambda *arguments: False)
    x, job = hard_matrix("cpu"), job_for(scheme, hadamard, is_blackwell)
    seeds = torch.tensor([2**40 + 1, 77]) if stochastic else None
    results = two_way.in_one_pass(x, job, seeds, wants_columns=True)
    assert_same_bytes(results, two_way.in_two_passes(x, job, seeds, wants_columns=True))
    for real, fake in zip(
        results, two_way.in_one_pass(x.to("meta"), job, None, wants_columns=True), strict=True
    ):
        assert (real.scale.stride(), real.data.shape) == (fake.scale.stride(), fake.data.shape)
        assert (real.scheme, real.swizzled) == (job.stored, job.swizzled)
        assert real.scale.is_contiguous() == (job.stored != as_scheme("fp8_group"))


def test_without_triton_one_direction_is_quantized_alone(monkeypatch):
    monkeypatch.setattr(two_way, "is_available", lambda library: False)
    x, job = varied(5, 32), job_for("nvfp4", 16, True)
    for way in two_way.in_one_pass, two_way.in_two_passes:
        by_rows, by_columns = way(x, job, None, wants_columns=False)
        assert_same_quantized(by_rows, db.quantize(x, "nvfp4", swizzle=True))
        assert by_columns is None


@pytest.mark.parametrize("wants_columns", [False, True])
def test_the_kernel_gets_each_directions_outputs_and_seed(wants_columns):
    x, job = torch.ones(5, 32), job_for("nvfp4", 16, False)
    with mock.patch("dtype_bridge.tensors.kernels.gpu_two_way.try_quantizing") as kernel:
        kernel.side_effect = lambda x, by_rows, by_columns, job: by_rows.global_scale.fill_(7)
        results = two_way.in_one_pass(x, job, torch.tensor([3, 4]), wants_columns)
    _, by_rows, by_columns, given_job = kernel.call_args.args
    assert (by_rows.data.shape, by_rows.seed.tolist(), given_job) == ((5, 16), [3], job)
    assert results.by_rows.global_scale == 7
    if wants_columns:
        assert (by_columns.data.shape, by_columns.seed.tolist()) == ((32, 8), [4])
    else:
        assert by_columns is None


@pytest.mark.parametrize(
    ("scheme", "hadamard", "seeds", "is_shared"),
    [
        ("fp8", 1, None, True),
        ("fp8_block", 1, None, True),
        ("fp8", 2, None, False),
        ("fp8", 1, [3, 4], False),
        ("fp8_row", 1, None, False),
        (db.Scheme("e4m3", (4, 8)), 1, None, False),
        (db.Scheme("e4m3", (8, 4)), 1, None, False),
        (SQUARE_NVFP4, 1, None, False),
    ],
    ids=str,
)
def test_square_blocks_serve_both_directions_if_nothing_else_differs(
    scheme, hadamard, seeds, is_shared
):
    x, job = varied(6, 20), job_for(scheme, hadamard, False)
    by_rows, by_columns = two_way.in_two_passes(x, job, seeds and torch.tensor(seeds), True)
    assert shares_memory(by_rows, by_columns) == is_shared
    if hadamard == 1:
        for q, matrix, seed in zip(
            (by_rows, by_columns), (x, x.T), seeds or [None, None], strict=True
        ):
            options = ScaleOptions(seed=seed and torch.tensor([seed]))
            assert torch.equal(
                q.dequantize(), quantize_part(matrix, job.scheme, None, options).dequantize()
            )


@pytest.mark.parametrize(("size", "rows", "padded"), [(4, 5, 8), (32, 75, 96)])
def test_rows_are_padded_with_zeros_and_the_signs_repeat(size, rows, padded):
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1] * 2)[:size]
    x = torch.randn(rows, 3)
    transposed = db.hadamard(torch.cat([x, torch.zeros(padded - rows, 3)]), size, 0, signs).T
    _, by_columns = two_way.in_two_passes(x, job_for("int8_row", size, False), None, True)
    assert_same_quantized(by_columns, db.quantize(transposed, "int8_row"))


def test_the_cuts_are_transposed_with_the_matrix(monkeypatch):
    cuts_seen = []

    def quantize_alone(x, scheme, cuts, options):
        cuts_seen.append(cuts.axes)
        return quantize_part(x, scheme, None, options)

    monkeypatch.setattr(two_way, "quantize_part", quantize_alone)
    two_way.in_two_passes(
        torch.ones(3, 5), job_for("fp8_row", 1, False), None, True, Cuts("mesh", (0, None, 1))
    )
    assert cuts_seen == [(0, None, 1), (1, None, 0)]
