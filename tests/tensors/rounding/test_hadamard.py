import math
from unittest import mock

import pytest
import scipy.linalg
import torch
from helpers import assert_same_values

import dtype_bridge as db
from dtype_bridge.tensors.rounding import hadamard as module
from dtype_bridge.tensors.rounding.hadamard import check_size, sylvester


@pytest.mark.parametrize("size", [2, 16, 1024])
def test_sylvesters_matrix_is_scipys(size):
    assert torch.equal(
        sylvester(size, torch.int64, "cpu"), torch.from_numpy(scipy.linalg.hadamard(size))
    )


@pytest.mark.parametrize("has_signs", [False, True])
@pytest.mark.parametrize(
    ("shape", "size", "axis"),
    [
        ((24,), 8, 0),
        ((5, 24), 8, 1),
        ((24, 5), 8, -2),
        ((3, 12, 5), 4, 1),
        ((12, 3, 5), 4, -3),
        ((3, 768), 256, -1),
    ],
)
def test_each_run_is_signed_and_multiplied_by_the_orthonormal_matrix(shape, size, axis, has_signs):
    x = torch.randn(shape, dtype=torch.float64)
    signs = torch.randn(size).sign() if has_signs else None
    matrix = torch.from_numpy(scipy.linalg.hadamard(size) / math.sqrt(size))
    runs = x.movedim(axis, -1).split(size, -1)
    expected = torch.cat([(run * signs if has_signs else run) @ matrix for run in runs], -1)
    torch.testing.assert_close(db.hadamard(x, size, axis, signs), expected.movedim(-1, axis))


def test_by_default_it_runs_along_the_last_axis():
    assert db.hadamard(torch.tensor([[[1.0, 2, 3, 4]]]), 4).tolist() == [[[5, -1, -2, 0]]]


def test_it_is_computed_in_float32_whatever_the_dtype_or_autocast():
    x = torch.randn(5, 32)
    expected = db.hadamard(x, 32)
    with torch.autocast("cpu"):
        assert torch.equal(db.hadamard(x, 32), expected)
    half = x.bfloat16()
    assert_same_values(db.hadamard(half, 32), db.hadamard(half.float(), 32).bfloat16())
    assert db.hadamard(x.to("meta"), 32).shape == (5, 32)


@pytest.mark.parametrize(("size", "builds"), [(128, 1), (256, 2)])
def test_only_a_small_matrix_is_kept_and_it_serves_gradients_too(size, builds, monkeypatch):
    monkeypatch.setattr(module, "_MATRICES", {})
    x = torch.ones(size, requires_grad=True)
    with mock.patch.object(module, "sylvester", wraps=sylvester) as build:
        with torch.inference_mode():
            db.hadamard(x, size)
        db.hadamard(x, size)[0].backward()
    assert build.call_count == builds
    torch.testing.assert_close(x.grad, torch.full((size,), size**-0.5))


def test_a_size_is_a_power_of_two_from_2_to_4096():
    assert [check_size(size, "size") for size in (2, 4096)] == [2, 4096]
    for size in 0, 1, 3, 12, 4095, 8192, 4.0, True:
        with pytest.raises(db.ArgumentError, match="width is a power of two from 2 to 4096"):
            check_size(size, "width")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((12,), "power of two"),
        ((16,), "24 values, which is no multiple of 16"),
        ((8, 2), "no axis"),
        ((8, -3), "no axis"),
        ((8, 1.0), "no axis"),
        ((8, 1, torch.ones(4)), r"signs has shape \(4,\)"),
        ((8, 1, torch.ones(9)), r"signs has shape \(9,\)"),
        ((8, 1, [1] * 8), "signs must be a torch.Tensor"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(db.ArgumentError, match=message):
        db.hadamard(torch.ones(2, 24), *arguments)
