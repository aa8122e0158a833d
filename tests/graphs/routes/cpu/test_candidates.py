"""Which of the CPU's kernels are candidates for a problem."""

import pytest
import torch
from route_problems import problem_of, varied

import dtype_bridge as db
from dtype_bridge.graphs.gpus import Settings, Target, find_gpu
from dtype_bridge.graphs.routes.cpu import candidates

CPU = Target(None, torch.device("cpu"), Settings(tf32=False, deterministic=False))


def names_of(function, *operands, target=CPU, **options):
    problem = problem_of(function, *operands, **options)
    return [candidate.name for candidate in candidates.candidates(problem, target)]


def test_each_operator_has_its_own_kernels_and_integers_come_first():
    x, w, images = varied("int8", 3, 8), varied("int8", 5, 8), varied("int8", 1, 1, 8)
    assert names_of(db.linear, x, w) == ["integers", "weight-only"]
    assert names_of(db.linear, torch.ones(3, 8), w) == ["weight-only"]
    assert names_of(db.conv, images, images) == ["integers"]
    assert names_of(db.layer_norm, torch.ones(3, 8)) == ["norm"]
    q, cache = torch.ones(1, 1, 1, 16), varied("int8", 1, 1, 4, 16)
    assert names_of(db.attention, q, cache, cache, lengths=torch.tensor([2])) == ["decoding"]


def test_transposed_convolutions_and_batched_products_have_none():
    x = varied("int8", 3, 3, 3)
    assert names_of(db.conv_transpose, x, x) == names_of(db.matmul, x, x) == []


def test_float64_has_none():
    x, w = torch.ones(3, 8), varied("int8", 5, 8)
    assert names_of(db.linear, x.double(), w, out_dtype=torch.float32) == []
    assert names_of(db.linear, x, w, out_dtype=torch.float64) == []


@pytest.mark.parametrize(
    "change",
    [{"gpu": find_gpu("h100")}, {"device": None}, {"device": torch.device("meta")}],
)
def test_other_devices_have_none(change):
    assert names_of(db.rms_norm, torch.ones(3, 8), target=CPU._replace(**change)) == []
