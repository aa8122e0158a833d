"""Which problems reach which of the Triton kernels."""

import pytest
import torch
from cases import meta
from triton_route import call_of, target

import dtype_bridge as db
from dtype_bridge.graphs.gpus import Gpu

# The kernels are imported before any test turns the interpreter on.
from dtype_bridge.graphs.routes.triton import attention, candidates, norm, products  # noqa: F401

BF16 = torch.bfloat16
X, WEIGHT = meta(BF16, 3, 128), meta("nvfp4", 48, 128)
Q, CACHE, LENGTHS = meta(BF16, 3, 4, 1, 32), meta(BF16, 3, 2, 80, 32), meta(torch.int32, 3)
FP8_CACHE = meta("fp8_row", 3, 2, 80, 32)


def names(gpu, operator, *arguments, **options):
    problem = call_of(operator, *arguments, **options).problem
    return [candidate.name for candidate in candidates.candidates(problem, target(gpu))]


def test_a_product_needs_a_quantized_weight():
    assert names("a100", db.linear, X, WEIGHT) == ["packed"]
    assert names("a100", db.linear, X, meta(BF16, 48, 128)) == []
    assert names("a100", db.linear, meta("fp8", 3, 128), meta(BF16, 48, 128)) == []


def test_every_norm_is_taken():
    assert names("a100", db.rms_norm, X) == names("a100", db.layer_norm, X, X[0]) == ["norm"]


def test_attention_is_taken_where_torch_would_need_a_copy_or_a_mask():
    assert names("a100", db.attention, Q, CACHE, CACHE) == []
    assert names("a100", db.attention, Q, CACHE, FP8_CACHE) == []
    assert names("a100", db.attention, Q, FP8_CACHE, CACHE) == ["decoding"]
    assert names("a100", db.attention, Q, CACHE, CACHE, lengths=LENGTHS) == ["decoding"]
    assert names("a100", db.attention, Q, CACHE, CACHE, softcap=30.0) == ["decoding"]


def test_a_convolution_is_not_taken():
    assert names("a100", db.conv, meta(BF16, 1, 16, 5, 5), meta("fp8", 8, 16, 3, 3)) == []


def test_a_gpu_without_bfloat16_is_not_served_even_with_the_interpreter_on(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert names(Gpu("t4", 750, 40, 65536), db.linear, X, WEIGHT) == []


@pytest.mark.parametrize(("setting", "expected"), [("1", ["general"]), ("0", []), ("2", [])])
def test_the_cpu_is_served_only_by_the_interpreter_and_never_for_attention(
    setting, expected, monkeypatch
):
    monkeypatch.setenv("TRITON_INTERPRET", setting)
    assert names(None, db.linear, X, WEIGHT) == expected
    assert names(None, db.attention, Q, CACHE, CACHE, lengths=LENGTHS) == []


def test_without_triton_there_is_no_candidate(monkeypatch):
    monkeypatch.setattr(candidates, "is_available", lambda name: name != "triton")
    assert names("a100", db.linear, X, WEIGHT) == []
