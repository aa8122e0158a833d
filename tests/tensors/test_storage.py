import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import WIDE
from torch._subclasses import FakeTensorMode

import dtype_bridge as db
from dtype_bridge.tensors import storage
from dtype_bridge.tensors.storage import (
    FP4_PAIRS,
    as_bytes,
    as_saved,
    check_tensor,
    format_of,
    from_saved,
    holder,
    memory_order,
    paired_axis,
)


@pytest.fixture
def exporting(monkeypatch):
    monkeypatch.setattr(storage, "is_exporting", lambda: True)


def test_a_format_is_found_by_any_spelling():
    for spelling in "e4m3", torch.float8_e4m3fn, db.DataType.FLOAT8_E4M3FN, ml_dtypes.float8_e4m3fn:
        assert format_of(spelling).name == "float8_e4m3fn"
    with pytest.raises(db.UnknownTypeError):
        format_of("e4m33")


def test_numbers_of_8_bits_or_fewer_are_narrow():
    names = ["fp4", "int8", "e8m0", "bool", "fp16"]
    assert [storage.is_low_precision(format_of(name)) for name in names] == [
        True,
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("int8", torch.int8),
        ("int4", torch.uint8),
        ("int7", torch.uint8),
        ("e2m3", torch.uint8),
        ("fp4", FP4_PAIRS),
        ("e8m0", torch.float8_e8m0fnu),
        ("fp32", torch.float32),
        ("int32", torch.int32),
    ],
)
def test_codes_are_held_in_their_own_dtype_if_torch_packs_it(name, dtype):
    assert holder(format_of(name)) == dtype


def test_an_export_holds_as_bytes_what_it_cannot_save(exporting):
    assert [holder(format_of(name)) for name in ("fp4", "e8m0", "e5m2")] == [
        torch.uint8,
        torch.uint8,
        torch.float8_e5m2,
    ]


def test_only_one_byte_types_are_viewed_as_bytes():
    assert as_bytes(torch.tensor([-2], dtype=torch.int8)).tolist() == [254]
    for tensor in torch.ones(2), torch.ones(2).half(), torch.ones(2, dtype=torch.uint8):
        assert as_bytes(tensor) is tensor


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("fp4", torch.uint8),
        ("e8m0", torch.uint8),
        ("e5m2", torch.float8_e5m2),
        ("e2m3", torch.uint8),
    ],
)
def test_a_tensor_is_saved_in_a_dtype_that_export_knows_and_comes_back(name, saved):
    record = format_of(name)
    tensor = torch.arange(3, dtype=torch.uint8).view(holder(record))
    assert as_saved(tensor).dtype == saved
    assert from_saved(as_saved(tensor), record).dtype == tensor.dtype
    assert from_saved(tensor, record) is tensor


def test_within_an_export_only_constants_change_their_dtype_and_do_so_unseen(exporting):
    record, codes = format_of("e8m0"), torch.arange(3, dtype=torch.uint8)
    with FakeTensorMode() as mode:
        traced = mode.from_tensor(codes)
        assert from_saved(traced, record) is traced
        constant = from_saved(codes, record)
        as_codes = as_bytes(constant)
        assert type(as_bytes(traced.view(torch.float8_e8m0fnu))) is type(traced)
    assert (type(constant), constant.dtype) == (torch.Tensor, torch.float8_e8m0fnu)
    assert type(as_codes) is torch.Tensor and as_codes.tolist() == [0, 1, 2]


def test_wide_floats_have_16_bits_or_more():
    assert [
        storage.high_precision_dtype(name, "x") for name in ("fp32", "bf16", "fp16", "fp64")
    ] == WIDE
    for name in "int32", "e5m2", "e2m3":
        with pytest.raises(db.ArgumentError, match="out must be float16"):
            storage.high_precision_dtype(name, "out")


class Labelled(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        return NotImplemented


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.ones(2), "w must be a torch.Tensor, but is a ndarray"),
        (lambda: torch.eye(2).to_sparse(), "w is sparse or nested"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), "w is sparse or nested"),
        (
            lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)),
            "w is a Wrapper, a tensor subclass",
        ),
    ],
)
def test_only_tensors_whose_memory_holds_their_values_pass(make, message):
    x = torch.ones(2)
    for plain in x, torch.nn.Parameter(x), x.as_subclass(Labelled), FakeTensorMode().from_tensor(x):
        check_tensor(plain, "w")
    with pytest.raises(db.ArgumentError, match=message):
        check_tensor(make(), "w")


def test_trailing_axes_are_added_and_never_removed():
    shapes = [storage.with_trailing_axes(torch.ones(3, 5), rank).shape for rank in (1, 2, 4)]
    assert shapes == [(3, 5), (3, 5), (3, 5, 1, 1)]


def test_sizes_are_rounded_up():
    for size in range(1, 70):
        assert storage.next_power_of_two(size) == 2 ** math.ceil(math.log2(size))
        assert storage.ceil_div(size, 7) == math.ceil(size / 7)


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_are_padded_until_they_fill_whole_bytes(bits):
    whole = [count for count in range(33) if count * bits % 8 == 0]
    assert storage.pack_size(bits) == whole[1]
    for count in range(20):
        byte_count = storage.packed_bytes(count, bits)
        assert type(byte_count) is int
        assert byte_count * 8 == min(n for n in whole if n >= count) * bits


def test_the_order_in_memory_undoes_any_permutation():
    x = torch.empty(3, 4, 5, 6)
    for order in itertools.permutations(range(4)):
        assert (
            memory_order(x.permute(order)) == storage.inverse(order) == np.argsort(order).tolist()
        )


def test_gaps_give_the_identity_and_equal_strides_keep_their_order():
    assert memory_order(torch.empty(3, 8).T[::2]) == [0, 1]
    assert memory_order(torch.empty(3, 1, 1, 5).permute(3, 1, 2, 0)) == [1, 2, 3, 0]


def test_pairs_lie_along_the_only_unit_stride_or_the_named_axis():
    x = torch.empty(3, 4, 5)
    assert (paired_axis(x), paired_axis(x.mT), paired_axis(torch.empty(0, 1, 1))) == (2, 1, 2)
    assert [paired_axis(x, named) for named in (-3, -1, 0, 2)] == [0, 2, 0, 2]
    for named in 3, 4, -4, 1.0:
        with pytest.raises(db.ArgumentError, match="not an axis of a 3-D"):
            paired_axis(x, named)
    for wrong in x[..., ::2], torch.empty(()).expand(3):
        with pytest.raises(db.ArgumentError, match="has none"):
            paired_axis(wrong)
    with pytest.raises(db.ArgumentError, match=r"axes \[0, 1\] all have it"):
        paired_axis(torch.empty(3, 1))
