import pytest
import torch
from helpers import assert_same_quantized
from quantized_samples import sample

import dtype_bridge as db
from dtype_bridge.tensors.base import Links
from dtype_bridge.tensors.leaves import for_operators_alone, from_leaves, leaf_count, leaves_of

CASES = pytest.mark.parametrize(
    ("scheme", "count"),
    [("mxfp4", 2), ("nvfp4", 3), (db.Scheme("int8", 4, zero_point=True), 3)],
    ids=str,
)


@CASES
def test_leaves_of_any_dtype_of_the_right_size_make_the_tensor_again(scheme, count):
    q, links = sample(scheme, 3, 32), Links(is_copy=True)
    leaves = leaves_of(q)
    assert len(leaves) == leaf_count(q.scheme) == count
    assert {leaf.dtype for leaf in leaves} <= {torch.uint8, torch.float32}
    integers = iter(
        [*[leaf.view(torch.int8 if leaf.itemsize == 1 else torch.int32) for leaf in leaves], "next"]
    )
    again = from_leaves(q._spec, integers, links)
    assert_same_quantized(again, q)
    assert again._links == links and list(integers) == ["next"]


@CASES
def test_leaves_for_an_operator_are_wrapped_as_they_are(scheme, count):
    q = sample(scheme, 3, 32)
    leaves = leaves_of(q)
    wrapped = for_operators_alone(q._spec, [*leaves, "next"])
    fields = [wrapped.data, wrapped.scale, wrapped.global_scale, wrapped.zero_point]
    assert [id(field) for field in fields if field is not None] == [id(leaf) for leaf in leaves]
    assert (wrapped.zero_point is None) == (q.zero_point is None)
