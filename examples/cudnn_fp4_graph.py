"""A hand-built cuDNN graph on NVFP4 tensors. `cudnn_tensor` counts values, not bytes."""

import cudnn
import torch

import dtype_bridge as db

FLOAT = db.library_type(torch.float32)
a = db.quantize(torch.randn(1, 128, 256), "nvfp4")
b = db.quantize(torch.randn(1, 128, 256), "nvfp4").mT
graph = cudnn.pygraph(intermediate_data_type=FLOAT, compute_data_type=FLOAT)


def dequantized(q: db.QuantizedTensor, block: list[int]) -> object:
    # Scales are declared as their grid, in whole 128 x 4 tiles, and bound swizzled.
    scales = db.cudnn_tensor(graph, q.scale, reordering_type=cudnn.tensor_reordering.F8_128x4)
    codes = db.cudnn_tensor(graph, q)
    print(codes.get_data_type(), codes.get_dim(), codes.get_stride())
    return graph.block_scale_dequantize(codes, scales, block)


product = graph.matmul(dequantized(a, [1, 16]), dequantized(b, [16, 1]))
both = db.cudnn_tensor(graph, (a.global_scale * b.global_scale).view(1, 1, 1))
out = graph.mul(product, both).set_output(True).set_data_type(db.library_type("bf16"))
if torch.cuda.is_available():  # Without a card, db.matmul_graph(a, b).to_cudnn("b200") validates.
    graph.validate()
print("output", out.get_data_type())
