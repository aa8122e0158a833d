"""A cuDNN graph of your own: an NVFP4 matmul, then a bias and a clamp. It compiles with no GPU."""

import torch

import dtype_bridge as db

device = "cuda" if torch.cuda.is_available() else "meta"
x = db.quantize(torch.randn(200, 256, device=device), "nvfp4")
w = db.quantize(torch.randn(128, 256, device=device), "nvfp4")
bias = torch.randn(1, 1, 128, device=device)

graph = db.pygraph(None if device == "cuda" else "b200")
product = db.cudnn_matmul(graph, x, w.mT, names=("x", "w"))  # Also adds the swizzled scales.
biased = graph.add(product, db.cudnn_tensor(graph, bias, "bias"))
y = graph.relu(biased, lower_clip=0.0, upper_clip=6.0)
y.set_output(True).set_data_type(db.library_type("bf16")).set_name("y")

support = db.check(graph)
print(f"{support.status}, in {support.launches} launches: {support.reason}")
outputs = db.compile(graph)(x=x, w=w.mT, bias=bias)
print("y is", outputs["y"].dtype, list(outputs["y"].shape))
