import pytest
import torch
from quantized_samples import varied
from torch.utils._pytree import tree_map

import dtype_bridge as db


def test_tree_map_follows_the_shapes_of_the_leaves():
    q = db.quantize(varied(4, 8, 70), "mxfp4")
    for function in (lambda t: t[:2], lambda t: t[1], lambda t: t[None], lambda t: t[:, 3:]):
        assert torch.equal(tree_map(function, q).dequantize(), function(q.dequantize()))
    for other in (q, q.swizzle(), db.quantize(varied(8, 8), "fp8_row")):
        with pytest.raises(db.ArgumentError, match="Index, split or reshape"):
            tree_map(lambda t: t[..., 1:], other)
