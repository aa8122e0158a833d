"""A kernel is specialised for a GPU that is not here as Triton's own launch would do it."""

import pkgutil
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from private_names import dotted_names

from dtype_bridge._compat import triton as compat


def test_triton_still_has_every_name_that_is_used():
    assert all(pkgutil.resolve_name(name) is not None for name in dotted_names("triton"))


@triton.jit(do_not_specialize=["free"])
def kernel(pointer, number, free, size: tl.constexpr):
    pass


def specialised(*arguments):
    with mock.patch.object(triton, "compile", lambda *given: given):
        return compat.compile_for(kernel, arguments, {"num_warps": 8}, 1030)


@pytest.mark.parametrize(
    ("number", "kind", "is_aligned"),
    [
        (1, "constexpr", False),
        (None, "constexpr", False),
        (1.0, "fp32", False),
        (16.0, "fp32", False),
        (0, "i32", True),
        (2, "i32", False),
        (24, "i32", False),
        (48, "i32", True),
        (-16, "i32", True),
        (1 << 40, "i64", True),
    ],
)
def test_an_integer_is_a_constant_if_it_is_one_and_aligned_if_16_divides_it(
    number, kind, is_aligned
):
    source, _, _ = specialised(None, number, 5, 32)
    assert source.signature == {
        "pointer": "constexpr",
        "number": kind,
        "free": "i32",
        "size": "constexpr",
    }
    assert source.attrs == ({(1,): [["tt.divisibility", 16]]} if is_aligned else {})
    assert source.constants[3,] == 32


@pytest.mark.parametrize(
    ("offset", "is_aligned"), [(0, True), (4, True), (12, True), (2, False), (1, False)]
)
@pytest.mark.parametrize("free", [1, 16])
def test_a_tensor_is_aligned_by_its_offset_in_bytes_and_a_free_integer_never(
    offset, is_aligned, free
):
    source, target, options = specialised(torch.ones(20)[offset:], 5, free, 32)
    assert (source.signature["pointer"], source.signature["free"]) == ("*fp32", "i32")
    assert list(source.attrs) == ([(0,)] if is_aligned else [])
    assert (target.backend, repr(target.arch), target.warp_size, options) == (
        "cuda",
        "103",
        32,
        {"num_warps": 8},
    )


@pytest.mark.parametrize(
    ("version", "expected"),
    [("3.7.1", False), ("3.8.0", True), ("3.10.0+git", True), ("4.0", True), ("2.9.0", False)],
)
def test_fp4_is_converted_to_bfloat16_from_triton_3_8(version, expected, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    assert compat.can_convert_fp4_to_bfloat16() is expected
