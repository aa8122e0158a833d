import dataclasses

import pytest
import torch
from torch.utils._pytree import tree_leaves

import dtype_bridge as db


def test_facts_and_repr():
    q = db.quantize(torch.ones(4, 64, dtype=torch.bfloat16), "nvfp4")
    assert q.nbytes == 4 * 32 + 4 * 4 + 4
    assert (q.data.dtype, q.scale.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e4m3fn)
    assert db.library_type(q, "torch") == torch.float4_e2m1fn_x2
    assert len(tree_leaves(q)) == 3
    assert repr(q.mT.to("meta")) == (
        "QuantizedTensor(nvfp4, shape=(64, 4), axis=0, dtype=torch.bfloat16, device='meta')"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = None
