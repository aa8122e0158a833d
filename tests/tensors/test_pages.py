import pytest
import torch

import dtype_bridge as db
from dtype_bridge.tensors.pages import (
    capacity_of,
    check_block_table,
    check_integers,
    check_pages,
    page_strides,
)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    "wrong",
    [integers(2), integers(4), integers(3, 1), integers(), torch.zeros(3), integers(3).short()],
)
def test_each_sequence_has_one_integer(wrong):
    check_integers(integers(3).long(), "lengths", "counts the keys", 3)
    with pytest.raises(
        db.ArgumentError, match=r"lengths counts the keys of each .* shape \[3\], but"
    ):
        check_integers(wrong, "lengths", "counts the keys", 3)


@pytest.mark.parametrize("wrong", [integers(3), integers(5, 3), integers(3, 5, 1)])
def test_a_block_table_has_a_row_for_each_sequence(wrong):
    check_block_table(integers(3, 5), 3)
    with pytest.raises(db.ArgumentError, match=r"block_table lists the pages .* \[3, pages\]"):
        check_block_table(wrong, 3)


def test_a_sequence_has_room_for_its_pages():
    assert capacity_of((11, 3, 7, 64), None) == 7
    assert capacity_of((11, 3, 7, 64), integers(4, 5)) == 35


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((3, 2, 5, 7), [70, 35, 7]), ((3, 1, 5, 7), [35, 0, 7]), ((3, 5), [5, 1, 0]), ((), [0, 0, 0])],
)
def test_an_axis_that_is_missing_or_of_size_1_is_broadcast(shape, strides):
    assert page_strides(torch.empty(shape)) == strides
    assert page_strides(None) == [0, 0, 0]


@pytest.mark.parametrize("page", [-1, 5, 6])
def test_the_first_page_outside_the_cache_is_named(page):
    check_pages(torch.tensor([0, 4]), 5)
    with pytest.raises(db.ArgumentError, match=f"names the page {page}, but the cache has 5"):
        check_pages(torch.tensor([0, page, 99]), 5)
