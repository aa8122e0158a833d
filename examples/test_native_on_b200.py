"""A test for your own CI, which needs no GPU: this layer multiplies in FP4 on a B200."""

import torch

import dtype_bridge as db


def test_the_up_projection_is_native_on_b200() -> None:
    x = torch.empty(512, 4096, dtype=torch.bfloat16, device="meta")
    w = torch.empty(14336, 4096, dtype=torch.bfloat16, device="meta")
    graph = db.matmul_graph(db.quantize(x, "nvfp4"), db.quantize(w, "nvfp4").mT, activation="silu")
    support = graph.check("b200")
    assert support.status == "native", support.reason
